import pytest
import torch
from driving import error, feed, using
from transformers import AutoConfig, DynamicCache

from tq_cache.capture.rope import max_positions
from tq_cache.capture.sample import calibration_sample
from tq_cache.hf import TurboQuantCache
from tq_cache.hf.calibration import calibrated_positions


def late_error(model, ids, first_position=0, **options):
    """The relative error in the logits of the last 16 tokens, fed after all the others."""
    positions = first_position + torch.arange(ids.shape[1], device=ids.device)[None]
    logits = []
    for cache in TurboQuantCache(model, **options), DynamicCache():
        for part in slice(None, -16), slice(-16, None):
            output = model(ids[:, part], position_ids=positions[:, part], **using(model, cache))
        logits.append(output.logits)
    return ((logits[0] - logits[1]).norm() / logits[1].norm()).item()


def test_the_bundled_text_is_used_and_spread_over_all_positions():
    ids, positions = calibration_sample(lambda text: list(text.encode()), 256, 100_000)
    assert bytes(ids[0, 0, :9].tolist()) == b"The ferry"
    assert torch.equal(ids[:, 0], ids[:, 1])
    assert torch.equal(positions[0, 0], torch.arange(ids.shape[2]))
    assert positions[:, 1].float().histc(10, 0, 100_000).min() > 150


def test_a_tokenizer_of_another_model_is_refused():
    with pytest.raises(ValueError, match="vocabulary of 100"):
        calibration_sample(lambda text: list(text.encode()), 100, 512)


def test_outlier_key_channels_cost_nothing(make_model, ids):
    plain, wild = make_model(), make_model()
    for layer in wild.model.layers:
        for projection, gain in (layer.self_attn.k_proj, 32), (layer.self_attn.q_proj, 1 / 32):
            projection.weight.view(-1, 32, 64)[:, [2, 18, 9, 25]] *= gain
    assert late_error(wild, ids) < 1.15 * late_error(plain, ids)


@pytest.mark.parametrize("gain", [1.25e5, 1e-8])
def test_huge_tiny_and_zero_values_cost_nothing(make_model, ids, gain):
    plain, wild = (make_model(max_position_embeddings=512) for _ in range(2))
    for usual, scaled in zip(plain.model.layers, wild.model.layers, strict=True):
        for attention in usual.self_attn, scaled.self_attn:
            attention.v_proj.weight[32:] = 0
        scaled.self_attn.v_proj.weight *= gain
        scaled.self_attn.o_proj.weight /= gain
    assert late_error(wild, ids) < 1.15 * late_error(plain, ids)


@pytest.mark.parametrize("first_position", [0, 100_000])
def test_a_key_bias_of_norm_600_through_rope_costs_little(make_model, ids, first_position):
    """As in Qwen2, the bias sits in a slowly turning pair of channels that queries barely use."""
    rope = {"rope_type": "default", "rope_theta": 1e5}
    plain, biased = (
        make_model("qwen2", max_position_embeddings=131_072, rope_parameters=rope) for _ in range(2)
    )
    for layer in biased.model.layers:
        layer.self_attn.k_proj.bias.view(-1, 32)[:, [15, 31]] = 600 / 2**0.5
        layer.self_attn.q_proj.weight.view(-1, 32, 64)[:, [15, 31]] /= 600
    assert late_error(biased, ids, first_position) < 1.3 * late_error(plain, ids)


@pytest.fixture
def make_biased(make_model):
    """Keys have a bias in channels that RoPE turns slowly, so their mean depends on the range."""

    def make(max_positions, **scaling):
        rope = {"rope_type": "default", "rope_theta": 1e6} | scaling
        model = make_model("qwen2", max_position_embeddings=max_positions, rope_parameters=rope)
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias.view(-1, 32)[:, 11:14] = 8
        return model

    return make


def never_widen(monkeypatch):
    monkeypatch.setattr("tq_cache.hf.cache.calibrated_positions", lambda _: 10**9)


def test_a_profile_from_the_short_text_holds_at_position_100_000(make_biased, ids, monkeypatch):
    spread, unspread = make_biased(131_072), make_biased(1024)
    far = late_error(spread, ids, 100_000)
    assert far < 1.2 * late_error(spread, ids)
    assert late_error(unspread, ids, 100_000) < 1.2 * far
    never_widen(monkeypatch)
    assert late_error(unspread, ids, 100_000) > 2 * far


ORIGINAL = {"factor": 16.0, "original_max_position_embeddings": 8192}
SCALINGS = {
    "yarn": ORIGINAL | {"beta_fast": 1e-3, "beta_slow": 1e-4, "attention_factor": 1.0},
    "llama3": ORIGINAL | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "linear": {"factor": 16.0},
    "dynamic": {"factor": 16.0},
    "longrope": ORIGINAL | {"short_factor": [0.1] * 16, "long_factor": [60.0] * 16},
}


@pytest.mark.parametrize("kind", SCALINGS)
def test_calibration_covers_the_first_and_last_positions_of_a_scaled_model(
    make_biased, ids, monkeypatch, kind
):
    never_widen(monkeypatch)
    scaled = make_biased(8192, rope_type=kind, **SCALINGS[kind])
    assert calibrated_positions(TurboQuantCache(scaled).profile.identity) == 131_072
    usual = late_error(make_biased(131_072), ids)
    for first_position in 0, 8192 - 500, 131_072 - 400:
        assert late_error(scaled, ids, first_position) < 1.5 * usual


@pytest.mark.parametrize(
    ("kind", "rope", "expected"),
    [
        (
            "qwen3",
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
            4096,
        ),
        (
            "qwen3",
            {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024},
            2048,
        ),
        (
            "llama",
            {"rope_type": "llama3", **SCALINGS["llama3"], "original_max_position_embeddings": 1024},
            2048,
        ),
        (
            "gemma3_text",
            {
                "full_attention": {"rope_type": "linear", "factor": 8.0},
                "sliding_attention": {"rope_type": "default"},
            },
            2048,
        ),
    ],
)
def test_a_factor_that_the_configured_limit_includes_is_not_applied_again(kind, rope, expected):
    config = AutoConfig.for_model(kind, max_position_embeddings=2048, rope_parameters=rope)
    assert max_positions(config) == expected


@pytest.mark.parametrize("kind", ["llama", "mistral", "deepseek_v3"])
def test_a_filled_cache_moves_to_a_wider_profile_when_it_passes_the_limit(make_family, ids, kind):
    model, ids = make_family(kind, max_position_embeddings=350), ids[:2]
    mask = torch.ones_like(ids)
    mask[1, :50] = 0
    cache, reference = TurboQuantCache(model), DynamicCache(config=model.config)
    errors = []
    for part in ids[:, :340], ids[:, 340:350], ids[:, 350:360]:
        assert calibrated_positions(cache.profile.identity) == 350
        errors.append(
            error(
                feed(model, cache, part, 5 if errors else 340, mask),
                feed(model, reference, part, mask=mask),
            )
        )
    assert calibrated_positions(cache.profile.identity) == 700
    assert errors[2] < 1.7 * errors[1], "the history is quantized twice, which doubles its variance"
