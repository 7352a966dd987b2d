import copy
import gc

import pytest
import torch
from driving import EVERYTHING, decoded, error, feed, ruin, using
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import DynamicCache

from tq_cache import PRESETS
from tq_cache.hf import TurboQuantCache


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_logits_are_close_and_really_come_from_the_pages(make_model, ids, dtype):
    model = make_model(dtype=dtype)
    exact, cache = model(ids).logits[:, -16:].float(), TurboQuantCache(model)
    assert 0.005 < error(decoded(model, cache, ids), exact) < 0.1
    cache.crop(-1)
    ruin(cache)
    assert error(feed(model, cache, ids[:, -1:]), exact[:, -1:]) > 0.3


def test_every_preset_runs_and_more_bits_are_closer(make_model, ids):
    model = make_model(head_dim=64)
    exact = model(ids).logits[:, -16:]
    errors = {
        name: error(decoded(model, TurboQuantCache(model, name), ids), exact) for name in PRESETS
    }
    assert errors["tq4"] < errors["tq3.5"] < errors["tq3"] < errors["tq2.5"] < errors["tq2"]
    assert errors["tq3.5"] < errors["paper-3.5"] < errors["paper-2.5"] < 0.8
    assert errors["tq2.5"] < errors["prod-k3v2"] < 0.6


def test_a_skipped_layer_is_exact_and_its_bytes_count(model, ids):
    exact, caches = (
        model(ids).logits[:, -16:],
        [TurboQuantCache(model, skip_layers=s) for s in ([], [0])],
    )
    compressed, skipping = (error(decoded(model, cache, ids), exact) for cache in caches)
    assert skipping < 0.8 * compressed
    both, one = (cache.nbytes - 4 * ids.numel() for cache in caches)  # Less the token ids
    assert one == both / 2 + ids.numel() * 2 * 2 * 32 * 4


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 5}, {"assistant_model": ...}]
)
@pytest.mark.parametrize("skipped", [[], [0]])
def test_generate_equals_dynamic_cache_while_the_window_covers_all(
    make_model, model, ids, options, skipped
):
    single = options.keys() & {"prompt_lookup_num_tokens", "assistant_model"}
    ids = ids[:1, :30].repeat(1, 2) if single else ids[:, :60]
    mask = torch.ones_like(ids)
    mask[1:2, :25] = 0
    if "assistant_model" in options:
        options = {"assistant_model": make_model(seed=1)}
    arguments = {"attention_mask": mask, "max_new_tokens": 20, "do_sample": False, **options}
    cache = TurboQuantCache(model, window=EVERYTHING, skip_layers=skipped)
    generated = model.generate(ids, **using(model, cache), **arguments)
    assert torch.equal(generated, model.generate(ids, **arguments))
    assert cache.get_seq_length() == generated.shape[1] - 1


def test_a_beams_score_is_what_its_tokens_score_alone(model, ids):
    prompt = ids[:1, :100]
    result = model.generate(
        prompt,
        **using(model, TurboQuantCache(model, window=4)),
        num_beams=4,
        num_return_sequences=4,
        max_new_tokens=12,
        length_penalty=0.0,
        return_dict_in_generate=True,
        output_scores=True,
    )
    cache = TurboQuantCache(model, window=4)
    first = feed(model, cache, result.sequences[:, :100])[:, -1:]
    logits = torch.cat([first, feed(model, cache, result.sequences[:, 100:-1], 1)], 1)
    scores = logits.log_softmax(-1).gather(2, result.sequences[:, 100:, None]).sum((1, 2))
    torch.testing.assert_close(scores, result.sequences_scores, atol=0.03, rtol=0)


def test_assisted_decoding_over_compressed_history_stays_near_exact(make_model, model, ids):
    result = model.generate(
        ids[:1, :300],
        **using(model, TurboQuantCache(model)),
        assistant_model=make_model(seed=1),
        max_new_tokens=45,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
    )
    assert error(torch.stack(result.logits, 1), model(result.sequences).logits[:, 299:-1]) < 0.1


def test_each_padded_row_equals_its_run_alone(model, ids):
    mask = torch.ones_like(ids)
    mask[0, :200], mask[1, 3:90], mask[1, 390:395] = 0, 0, 0
    cache = TurboQuantCache(model)
    feed(model, cache, ids[:, :384], 384, mask)
    batched = feed(model, cache, ids[:, 384:], 1, mask)
    for row, real in enumerate(mask.bool()):
        alone = TurboQuantCache(model)
        feed(model, alone, ids[row, :384][None, real[:384]])
        expected = feed(model, alone, ids[row, 384:][None, real[384:]], 1)
        assert error(batched[row, real[384:]], expected[0]) < 0.01


@pytest.mark.parametrize(("cropped", "tolerance"), [(0, 1e-6), (8, 1e-6), (9, 0.1), (100, 0.1)])
def test_cropping_undoes_tokens_across_the_windows_edge(model, ids, cropped, tolerance):
    cache = TurboQuantCache(model)
    feed(model, cache, ids[:1, :200])
    untouched = copy.deepcopy(cache)
    if cropped:
        feed(model, cache, ids[1:2, :cropped])
    cache.crop(-cropped)
    onward = ids[:1, 200:210]
    assert error(feed(model, cache, onward, 1), feed(model, untouched, onward, 1)) < tolerance


@settings(derandomize=True, deadline=None, max_examples=15, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.integers(-70, 90).filter(bool), min_size=2, max_size=6),
    st.sampled_from([1, 32, 100]),
)
def test_any_mix_of_chunks_crops_and_reorders_tracks_the_exact_cache(model, moves, window):
    generator = torch.Generator().manual_seed(0)
    cache, exact = TurboQuantCache(model, window=window), DynamicCache()
    for move in [40, *moves, 1]:
        if move > 0:
            ids = torch.randint(256, (2, move), generator=generator).to(model.device)
            assert error(feed(model, cache, ids), feed(model, exact, ids)) < 0.15
        for each in cache, exact:
            each.crop(max(min(move, 0), 1 - each.get_seq_length()))
            each.reorder_cache(torch.tensor([1, move % 2]))
        assert cache.get_seq_length() == exact.get_seq_length()


def test_a_prompt_can_be_copied_repeated_and_reset(model, ids):
    cache = TurboQuantCache(model)
    first = feed(model, cache, ids[:1, :100])
    triple = copy.deepcopy(cache)
    triple.batch_repeat_interleave(3)
    assert triple.profile is cache.profile
    assert triple.nbytes == 3 * cache.nbytes
    assert (
        error(feed(model, triple, ids[:, 100:101])[:1], feed(model, cache, ids[:1, 100:101])) < 1e-3
    )
    cache.reset()
    assert (cache.nbytes, cache.get_seq_length()) == (0, 0)
    assert torch.equal(feed(model, cache, ids[:1, :100]), first)


def test_nbytes_is_all_that_the_cache_holds(make_model):
    model = make_model(head_dim=64, max_position_embeddings=8192)
    cache = TurboQuantCache(model)

    def live_bytes():
        gc.collect()
        storages = (x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    ids = torch.ones(1, 4096, dtype=torch.long, device=model.device)
    feed(model, TurboQuantCache(model), ids[:, :1])
    before = live_bytes()
    feed(model, cache, ids, 60)
    assert live_bytes() - before == cache.nbytes
    assert 4.25 < 8 * cache.nbytes / (4096 * 2 * 2 * 2 * 64) <= 4.8


@pytest.mark.parametrize("skipped", [[], [0]])
def test_an_interrupted_step_loses_nothing(model, ids, skipped):
    def interrupt(*_):
        raise KeyboardInterrupt

    cache = TurboQuantCache(model, skip_layers=skipped)
    feed(model, cache, ids[:, :200])
    with (
        model.model.layers[1].register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        feed(model, cache, ids[:, 250:])
    assert model.config._attn_implementation == "sdpa"
    assert error(feed(model, cache, ids[:, 200:201]), model(ids[:, :201]).logits[:, -1:]) < 0.1


def test_misuse_is_refused_and_leaves_the_cache_as_it_was(make_model, model, ids):
    cache = TurboQuantCache(model)
    feed(model, cache, ids[:, :50])
    step, hidden = ids[:, 50:51], torch.ones_like(ids[:, :51]).index_fill(1, ids.new_tensor([7]), 0)
    for call, message in [
        (lambda: make_model()(step, **using(model, cache)), "the model it was made for"),
        (lambda: model(step[:1], **using(model, cache)), "holds 3 sequences"),
        (lambda: model(step, hidden, **using(model, cache)), "already cached"),
        (lambda: model(step, hidden[:, None, None] > 0, **using(model, cache)), "masks other"),
        (lambda: model(step, hidden[:, :1], **using(model, cache)), r"shape \[3, 51\]"),
        (lambda: cache.crop(5), "negative count"),
        (lambda: TurboQuantCache(model, "tq9"), "choose from tq4"),
        (lambda: TurboQuantCache(model, window=0), "at least 1"),
        (lambda: TurboQuantCache(model, windows=4), "unknown option 'windows'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert error(feed(model, cache, step), model(ids[:, :51]).logits[:, -1:]) < 0.1


def test_a_backward_pass_fails_rather_than_skip_attention(model, ids):
    logits = feed(model.requires_grad_(True), TurboQuantCache(model), ids[:, :10])
    with pytest.raises(ValueError, match="gradients"):
        logits.sum().backward()
