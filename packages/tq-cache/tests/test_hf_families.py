"""Each family of models, against the same model with transformers' own cache."""

import copy

import pytest
import torch
from driving import EVERYTHING, decoded, error, feed, ruin, using
from families import FAMILIES, SLIDING
from transformers import DynamicCache

from tq_cache.hf import TurboQuantCache


def usual(model):
    return DynamicCache(config=model.config)


@pytest.fixture
def compress_every_window(monkeypatch):
    """Sends sliding layers through the kernels even where the exact window covers them."""
    monkeypatch.setattr("tq_cache.hf.calibration.saves_memory", lambda *_: True)


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.usefixtures("compress_every_window")
def test_family(make_family, ids, kind):
    """Exact while the window covers all, close with the default one, and far with ruined pages."""
    model, ids = make_family(kind), ids[:2]
    reference, cache = usual(model), TurboQuantCache(model)
    exact = decoded(model, reference, ids)
    assert error(decoded(model, TurboQuantCache(model, window=EVERYTHING), ids), exact) < 1e-4
    assert 0.002 < (found := error(decoded(model, cache, ids), exact)) < 0.2
    ruin(cache)
    onward = ids[:, :4]
    assert error(feed(model, cache, onward), feed(model, reference, onward)) > 4 * found


@pytest.mark.parametrize(
    ("kind", "skipped"),
    [
        ("gemma2", []),
        ("gpt_oss", []),
        ("gpt_oss", [0]),
        ("gemma4_text", []),
        ("gemma4_text", [1]),
        ("deepseek_v3", [1]),
        ("qwen3_5_text", []),
        ("falcon_h1", [0]),
    ],
)
@pytest.mark.usefixtures("compress_every_window")
def test_padded_beams_and_speculation_equal_the_usual_caches(make_family, ids, kind, skipped):
    model, prompts = make_family(kind), ids[:2, :150].repeat(1, 2)
    mask = torch.ones_like(prompts)
    mask[1, :120] = 0
    runs = [(2, {"num_beams": 2})]
    if not getattr(model, "_is_stateful", False):
        runs.append((1, {"prompt_lookup_num_tokens": 20}))
    for rows, options in runs:
        inputs = {"input_ids": prompts[:rows], "attention_mask": mask[:rows], **options}
        inputs |= {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
        cache = TurboQuantCache(model, window=EVERYTHING, skip_layers=skipped)
        ours, theirs = model.generate(**inputs, **using(model, cache)), model.generate(**inputs)
        assert cache.get_seq_length() == 307
        assert torch.equal(ours.sequences, theirs.sequences)
        assert error(torch.stack(ours.logits), torch.stack(theirs.logits)) < 1e-4


def test_a_short_sliding_window_stays_exact_with_its_cap(make_family, ids):
    model = make_family("gemma2", sliding_window=40)
    assert list(TurboQuantCache(model)._codecs) == [1]
    cache, reference = TurboQuantCache(model, window=EVERYTHING), usual(model)
    assert error(decoded(model, cache, ids), decoded(model, reference, ids)) < 1e-4
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-1)
    assert error(feed(model, cache, ids[:, :2]), feed(model, reference, ids[:, :2])) < 1e-4


@pytest.mark.parametrize(("window", "share"), [(128, 1), (1024, 0.36)])
def test_a_sliding_window_holds_less_than_the_usual_cache_at_any_length(make_family, window, share):
    model = make_family("mistral", sliding_window=window, head_dim=64, dtype=torch.bfloat16)
    cache, reference, sizes = TurboQuantCache(model), usual(model), []
    for tokens in window + 100, 700, 1:
        for each in cache, reference:
            feed(model, each, torch.ones(1, tokens, dtype=torch.long, device=model.device))
        sizes.append(cache.nbytes)
    assert sizes[0] == sizes[1] == sizes[2]
    assert sizes[0] < share * sum(x.keys.nbytes + x.values.nbytes for x in reference.layers)


def test_the_baseline_presets_slide_too(make_family, ids):
    model = make_family("mistral", head_dim=64)
    cache = TurboQuantCache(model, "paper-3.5")
    assert error(decoded(model, cache, ids[:1]), model(ids[:1]).logits[:, -16:]) < 0.6


def test_a_sliding_window_is_cropped_as_far_as_it_was_recorded(make_family, ids):
    model = make_family("mistral")
    cache = TurboQuantCache(model)
    feed(model, cache, ids[:1])
    untouched = copy.deepcopy(cache)
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-SLIDING)
    cache.activate_past_recording()
    feed(model, cache, ids[1:2], 150)
    cache.crop(-400)
    assert cache.nbytes == untouched.nbytes
    assert error(feed(model, cache, ids[2:, :4]), feed(model, untouched, ids[2:, :4])) < 0.08


def test_mla_of_deepseeks_size_holds_under_a_third_of_bf16(make_family, ids):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
    model = make_family("deepseek_v3", **sizes, num_hidden_layers=1, dtype=torch.bfloat16)
    cache, reference, ids = TurboQuantCache(model), usual(model), ids.view(1, -1)
    assert error(decoded(model, cache, ids), decoded(model, reference, ids)) < 0.15
    assert 3.3 * cache.nbytes < sum(x.keys.nbytes + x.values.nbytes for x in reference.layers)
    assert cache._attention[0].expansion.nbytes == 0


def test_a_shared_cache_is_held_once_and_at_each_layers_head_size(make_family):
    codecs = TurboQuantCache(make_family("gemma4_text"))._codecs
    assert {number: layer.keys.dim for number, layer in codecs.items()} == {0: 32, 1: 64}


@pytest.mark.usefixtures("compress_every_window")
def test_a_chunk_overwrites_a_shared_window_only_after_its_last_reader(make_family, ids):
    model = make_family("gemma3n_text")
    cache = TurboQuantCache(model, window=EVERYTHING)
    assert error(feed(model, cache, ids[:1], 200), model(ids[:1]).logits) < 1e-4


def test_recurrent_state_is_untouched_copied_counted_and_reset(make_family, ids):
    model = make_family("qwen3_5_text")
    cache, reference = TurboQuantCache(model), usual(model)
    first = feed(model, cache, ids[:, :100], 50)
    feed(model, reference, ids[:, :100], 50)
    states = [
        [c.layers[0].conv_states[0], c.layers[0].recurrent_states[0]] for c in (cache, reference)
    ]
    assert all(map(torch.equal, *states))
    assert cache.nbytes == cache._contents.stores[None].nbytes + sum(x.nbytes for x in states[0])
    with pytest.raises(ValueError, match="recurrent layer"):
        cache.crop(-1)
    doubled = copy.deepcopy(cache)
    doubled.batch_repeat_interleave(2)
    step = ids[:, 100:101]
    twice = feed(model, doubled, step.repeat_interleave(2, 0))
    assert error(twice[1::2], feed(model, cache, step)) < 1e-3
    doubled.reset()
    assert torch.equal(feed(model, doubled, ids[:, :100], 50), first)


def test_a_convolution_is_cropped_only_as_far_as_it_was_recorded(make_family, ids):
    model = make_family("lfm2")
    cache = TurboQuantCache(model, window=EVERYTHING)
    feed(model, cache, ids[:1, :50])
    cache.activate_past_recording()
    feed(model, cache, ids[1:2, :5])
    with pytest.raises(ValueError, match="cannot crop 6 tokens"):
        cache.crop(-6)
    cache.crop(-5)
    assert error(feed(model, cache, ids[:1, 50:53]), model(ids[:1, :53]).logits[:, 50:]) < 1e-4


@pytest.mark.parametrize("kind", ["lfm2", "mistral"])
def test_an_interrupted_step_that_cannot_be_undone_is_reported(make_family, ids, kind):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = make_family(kind, max_position_embeddings=1024)
    cache = TurboQuantCache(model)
    first = feed(model, cache, ids[:1])
    with (
        model.model.layers[1].register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        feed(model, cache, ids[:1])
    with pytest.raises(ValueError, match="reset the cache"):
        feed(model, cache, ids[:1, :1])
    cache.reset()
    assert torch.equal(feed(model, cache, ids[:1]), first)


def test_phi_3_keeps_the_cache_for_a_prompt_beyond_its_original_length(make_model, ids):
    model = make_model("phi3", max_position_embeddings=512, original_max_position_embeddings=256)
    cache = TurboQuantCache(model)
    model.generate(ids[:1], **using(model, cache), max_new_tokens=3)
    assert cache.get_seq_length() == 402


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_phi_3_fills_the_same_cache_again_when_its_rope_switches(make_model, ids, options):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    limits = {"max_position_embeddings": 512, "original_max_position_embeddings": 128}
    model = make_model("phi3", hidden_size=128, rope_parameters=rope, **limits)
    options = options | {
        "max_new_tokens": 8,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    for window, low, high in (EVERYTHING, 0, 1e-4), (32, 0.002, 0.2):
        cache = TurboQuantCache(model, window=window)
        result = model.generate(ids[:1, :125], **using(model, cache), **options)
        assert cache.get_seq_length() == 132
        expected = model(result.sequences[:, :-1]).logits[0, -1]
        assert low <= min(error(beam, expected) for beam in result.logits[-1]) < high


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt_oss", "gemma4_text"])
@pytest.mark.usefixtures("compress_every_window")
def test_padding_inside_a_row_takes_up_part_of_a_sliding_window(
    make_family, ids, kind, monkeypatch
):
    """Later turns of a batched chat. The steps carry each window's far edge across the padding."""
    monkeypatch.setattr("tq_cache.hf.sliding._QUERY_BLOCK", 64)
    model, mask = make_family(kind), torch.ones_like(ids)
    mask[0, :20], mask[0, 100:130], mask[1, 150:153], mask[1, 296:299] = 0, 0, 0, 0
    chunks = ids.split([100, 190, *[1] * 16, 40, 4, *[1] * 6, 44], 1)

    def run(cache):
        return torch.cat([feed(model, cache, x, mask=mask) for x in chunks], 1)[mask.bool()]

    expected = run(usual(model))
    assert error(run(TurboQuantCache(model, window=EVERYTHING)), expected) < 1e-4
    assert error(run(TurboQuantCache(model)), expected) < 0.15


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("mistral", {"sliding_window": 64}, "at most 64 tokens.* saves nothing"),
        ("llama4_text", {"intermediate_size_mlp": 16, "num_local_experts": 2}, "chunked_attention"),
        ("deepseek_v32", FAMILIES["deepseek_v3"], "layers of type"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "masks other than causal"),
        ("llama", {"sliding_window": 64}, "whose mask ignores it"),
        ("recurrent_gemma", {"num_hidden_layers": 3}, "state outside the cache"),
        ("diffllama", {}, "transform their cached keys or values"),
        ("mamba", {}, "no KV cache"),
        ("bloom", {}, "cannot be replaced"),
        ("llama", {"head_dim": 24}, "multiple of 16"),
    ],
)
def test_unsupported_models_are_refused_at_once(make_model, kind, settings, message):
    model = make_model(kind, **{"max_position_embeddings": 128} | settings)
    with pytest.raises(ValueError, match=message):
        TurboQuantCache(model)
