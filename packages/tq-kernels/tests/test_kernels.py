"""Tests the CPU and Triton kernels against the reference."""

from dataclasses import replace

import pytest
import torch
from comparing import (
    TOLERANCE,
    assert_same_store,
    attention_errors,
    check_attention,
    relative_errors,
    with_history,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tq_core import Segment
from tq_kernels import PageLayout, Scoring, attend, read, reference, step, store
from tq_kernels.synthetic import Problem, Shape


def layout(keys, values):
    return PageLayout(tuple(Segment(*s) for s in keys), tuple(Segment(*s) for s in values))


SHAPES = {
    **{f"head-{dim}": Shape.uniform(dim) for dim in (16, 64, 80, 96, 128, 192, 256, 512)},
    **{f"{b}-bit-head-{dim}": Shape.uniform(dim, b) for b in (1, 2, 3) for dim in (64, 80, 128)},
    "bfloat16": Shape.uniform(128, dtype=torch.bfloat16),
    "bfloat16-head-64": Shape.uniform(64, dtype=torch.bfloat16),
    "bfloat16-head-256": Shape.uniform(256, num_kv_heads=1, dtype=torch.bfloat16),
    "float16": Shape.uniform(64, dtype=torch.float16),
    "no-sinks": Shape.uniform(64, num_sinks=0, window=1),
    "wide-window": Shape.uniform(64, num_sinks=70, window=50),
    "keys-192-values-128": Shape(layout([(192, 4)], [(128, 3)])),
    "three-segments": Shape(layout([(32, 4), (96, 2)], [(128, 2)])),
    "latent": Shape.latent(16),
    "latent-3-bit": Shape(replace(layout([(80, 3), (16, 4)], [(80, 3)]), latent=True), 1, 5),
    "eight-segments": Shape(layout(*[[(32, 3), (32, 1), (16, 2), (16, 1)]] * 2)),
    "four-segments": Shape(layout([(48, 3), (16, 1)], [(16, 4), (48, 3)])),
}


def store_in_steps(function, problem, *boundaries):
    starts = [0] * len(problem.lengths)
    for ends in (*boundaries, problem.lengths):
        _, key, value, batch = problem.step(starts, ends)
        function(key, value, problem.cache, batch)
        starts = ends
    return problem.cache, batch


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_store_equals_the_reference(kernels, shape):
    shape = replace(shape, num_kv_heads=2 if shape.layout.keys[0].width < 64 else 1)
    lengths = [66, 0, 13]
    actual, batch = store_in_steps(store, Problem(shape, lengths, kernels))
    assert_same_store(
        actual, store_in_steps(reference.store, Problem(shape, lengths, kernels))[0], batch
    )


def test_the_errors_of_equal_values_average_out(kernels):
    problem = Problem(Shape.uniform(128, num_kv_heads=1), [64], kernels)
    problem.values[0][:] = problem.values[0][0].clone()
    cache, batch = store_in_steps(store, problem)
    decoded = reference.read_pages(cache, batch.page_table[0], torch.arange(64, device=kernels))
    errors = decoded[..., cache.value_offset :] - problem.values[0]
    assert errors.mean(0).norm() < 0.5 * errors.norm(dim=-1).mean()


@pytest.mark.parametrize("chunk", [1, 7, 33, 512])
def test_any_chunking_leaves_the_same_store(kernels, chunk):
    shape, length = Shape.uniform(16, num_kv_heads=1, window=8), max(70, chunk + 5)
    ends = [[end] for end in range(chunk, length, chunk)]
    actual, batch = store_in_steps(store, Problem(shape, [length], kernels), *ends)
    assert_same_store(
        actual, store_in_steps(reference.store, Problem(shape, [length], kernels))[0], batch
    )


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_decode_equals_the_reference(kernels, shape):
    check_attention(shape, [200, 2], [201, 3], kernels)


@pytest.mark.parametrize(
    "name",
    [
        "head-80",
        "bfloat16-head-64",
        "bfloat16-head-256",
        "3-bit-head-64",
        "bfloat16",
        "four-segments",
        "latent-3-bit",
    ],
)
def test_prefill_equals_the_reference(kernels, name):
    check_attention(SHAPES[name], [170], [240], kernels)


@pytest.mark.parametrize("group", [1, 3, 4, 5, 6, 7, 8, 16, 24])
def test_any_group_size(kernels, group):
    check_attention(Shape.uniform(32, group=group), [120, 100], [121, 102], kernels)


def test_every_length_around_the_window_and_the_page_boundaries(kernels):
    ends = [*range(1, 40), *range(62, 68), *range(94, 99), *range(158, 163)]
    check_attention(Shape.uniform(32, num_kv_heads=1), [end - 1 for end in ends], ends, kernels)


def test_a_long_history_in_many_splits(kernels):
    check_attention(Shape.uniform(64, num_kv_heads=1), [3000], [3001], kernels)


def test_a_mixed_batch_keeps_each_prefix(kernels):
    starts, ends = [0, 400, 50, 90], [150, 430, 50, 91]
    check_attention(Shape.uniform(32, num_kv_heads=1, group=2), starts, ends, kernels)


def test_each_sequence_of_a_mixed_batch_equals_its_run_alone(kernels):
    shape, starts, ends = Shape.uniform(16, num_kv_heads=1, group=1), [0, 400], [1000, 500]
    problem = with_history(shape, starts, ends, kernels)

    def run(ends):
        *tensors, batch = problem.step(starts, ends)
        return attend(*tensors, problem.cache, batch, problem.scoring)

    alone = torch.cat([run([1000, 400]), run([0, 500])])
    assert relative_errors(run(ends), alone).max() < TOLERANCE


@settings(derandomize=True, deadline=None, max_examples=10, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 9)), min_size=1, max_size=3))
def test_ragged_batches(kernels, spans):
    starts, ends = [start for start, _ in spans], [start + count for start, count in spans]
    check_attention(Shape.uniform(32, num_kv_heads=1, group=3), starts, ends, kernels)


@pytest.mark.parametrize(("heads", "bits"), [(32, 2), (64, 3), (128, 4)])
def test_latent_attention_with_many_heads(kernels, heads, bits):
    check_attention(Shape.latent(heads, bits, dtype=torch.bfloat16), [130], [131], kernels)


@pytest.mark.parametrize("tokens", [2, 4, 8])
def test_speculative_tokens(kernels, tokens):
    check_attention(SHAPES["bfloat16"], [150], [150 + tokens], kernels)


@pytest.mark.parametrize(
    "rules",
    [
        *({"sliding_window": window} for window in (1, 20, 100, 198)),
        {"soft_cap": 1.5},
        {"sink_logits": torch.linspace(-2, 8, 4)},
        {"sliding_window": 70, "soft_cap": 3.0, "sink_logits": torch.linspace(-2, 3, 4)},
    ],
    ids="-".join,
)
@pytest.mark.parametrize("new_tokens", [1, 75])
def test_sliding_windows_soft_caps_and_learned_sinks(kernels, rules, new_tokens):
    starts, ends = [199, 2], [199 + new_tokens, 3]
    problem = with_history(Shape.uniform(32, group=2), starts, ends, kernels)
    placed = {name: x.to(kernels) if torch.is_tensor(x) else x for name, x in rules.items()}
    problem.scoring = Scoring(0.2, **placed)
    freed = max(0, 200 - rules.get("sliding_window", 200)) // 64
    problem.cache.pages[problem.step(starts, ends)[3].page_table[0, :freed].long()] = 0xFF
    assert attention_errors(problem, starts, ends).max() < TOLERANCE


def test_a_step_equals_a_store_and_then_attention(kernels):
    shape, starts, ends = Shape.uniform(80, num_kv_heads=1, window=20), [100, 2], [101, 9]
    whole, apart = (with_history(shape, starts, ends, kernels) for _ in range(2))
    query, key, value, batch = whole.step(starts, ends)
    store(key, value, apart.cache, batch)
    expected = attend(query, key, value, apart.cache, batch, apart.scoring)
    torch.testing.assert_close(step(query, key, value, whole.cache, batch, whole.scoring), expected)
    assert_same_store(whole.cache, apart.cache, batch)


def test_float32_is_exact_while_the_window_covers_everything(kernels):
    problem = with_history(Shape.uniform(64, window=200), [100], [170], kernels)
    assert attention_errors(problem, [100], [170]).max() < 1e-5


def test_a_slice_of_a_batch_takes_its_own_rows_of_strided_inputs(kernels):
    starts, ends = [60, 100], [63, 102]
    problem = with_history(Shape.uniform(32), starts, ends, kernels)
    *tensors, batch = problem.step(starts, ends)
    whole = attend(*tensors, problem.cache, batch, problem.scoring)
    fused = torch.cat(tensors, 1)[3:].split([x.shape[1] for x in tensors], 1)
    sliced = {name: x[1:] for name, x in vars(batch).items() if isinstance(x, torch.Tensor)}
    part = attend(*fused, problem.cache, replace(batch, **sliced), problem.scoring)
    assert relative_errors(part, whole[3:]).max() < TOLERANCE


@pytest.mark.parametrize("magnitude", [0, 1e-8, 1.25e5])
def test_extreme_values_survive_store_and_attention(kernels, magnitude):
    problem = Problem(Shape.uniform(32, num_kv_heads=1, num_sinks=0, window=1), [49], kernels)
    problem.cache.values.mean.zero_()
    problem.values[0] *= magnitude
    query, key, value, batch = problem.step([0], [49])
    exact = attend(query, key, value, problem.cache, batch, problem.scoring)[-1:]
    store(key, value, problem.cache, batch)
    *tensors, batch = problem.step([48], [49])
    coded = attend(*tensors, problem.cache, batch, problem.scoring)
    assert (coded - exact).norm() <= 0.2 * exact.norm()


def test_attention_with_the_portable_lookup(triton_device, monkeypatch):
    from tq_kernels import gpu

    portable = gpu.inspect_device(triton_device)._replace(use_ptx=False)
    monkeypatch.setattr(gpu, "inspect_device", lambda _: portable)
    check_attention(Shape.uniform(32), [200], [201], triton_device)


def test_scores_sixteen_times_sharper_lose_no_accuracy(triton_device):
    problem = with_history(
        Shape.uniform(128, dtype=torch.bfloat16), [300, 70], [301, 71], triton_device
    )
    for queries in problem.queries:
        queries *= 16
    # With mapped queries in bfloat16 the error is 0.03.
    assert attention_errors(problem, [300, 70], [301, 71]).max() < 0.008


def test_float16_values_at_the_limit_stay_finite(triton_device):
    problem = Problem(Shape.uniform(64, dtype=torch.float16), [201], triton_device)
    problem.values[0] = (problem.values[0].float().sign() * 65504).half()
    problem.queries[0][-1] = 8 * problem.keys[0][100].repeat_interleave(4, 0)
    _, key, value, batch = problem.step([0], [200])
    store(key, value, problem.cache, batch)
    *tensors, batch = problem.step([200], [201])
    _, values = read(problem.cache, batch, 0, 0, 200)
    reference.read(problem.cache, batch, 0, 0, expected := values.new_empty(200, 2, 128))
    assert relative_errors(values, expected[..., 64:]).max() < 0.005
    assert relative_errors(values, problem.values[0][:200]).max() < 0.3
    out = attend(*tensors, problem.cache, batch, problem.scoring)
    assert relative_errors(out[0], problem.values[0][100].repeat_interleave(4, 0)).max() < 0.3


@pytest.mark.parametrize("name", ["bfloat16", "latent"])
@pytest.mark.parametrize("poisoned", ["queries", "values"])
def test_a_nan_stays_in_its_own_sequence(triton_device, name, poisoned):
    """Neighbours share the programs that merge their pieces."""
    starts, ends = [100, 130, 70], [101, 131, 71]
    problem = with_history(SHAPES[name], starts, ends, triton_device)
    if poisoned == "queries":
        problem.queries[1].fill_(torch.nan)
    else:
        place, page = (
            problem.cache.layout.value_placements[0],
            problem.step(starts, ends)[3].page_table[1, 0],
        )
        problem.cache.pages[page, :, place.scale_offset + 2 * place.scale_half + 4 * 9 :][:, :2] = (
            0xFF
        )
    query, key, value, batch = problem.step(starts, ends)
    out = attend(query, key, value, problem.cache, batch, problem.scoring)
    assert out[1].isnan().all()
    assert attention_errors(problem, starts, ends)[[0, 2]].max() < TOLERANCE


def test_keys_and_values_may_be_unaligned(triton_device):
    problem = with_history(SHAPES["bfloat16"], [100], [102], triton_device)
    query, key, value, batch = problem.step([100], [102])
    expected = attend(query, key, value, problem.cache, batch, problem.scoring)
    key, value = (torch.nn.functional.pad(x, (1, 0))[..., 1:] for x in (key, value))
    assert torch.equal(attend(query, key, value, problem.cache, batch, problem.scoring), expected)


def test_offsets_past_four_gibibytes(kernels):
    problem = Problem(Shape.uniform(32, num_kv_heads=1), [129], kernels)
    shape = problem.cache.pages.shape
    far = torch.empty_strided(shape, (2**31 + 64, shape[2], 1), dtype=torch.uint8, device=kernels)
    problem.cache = replace(problem.cache, pages=far.fill_(0xFF))
    _, key, value, batch = problem.step([0], [128])
    store(key, value, problem.cache, batch)
    assert attention_errors(problem, [128], [129]).max() < TOLERANCE
    keys, _ = read(problem.cache, problem.step([128], [129])[3], 0, 0, 128)
    assert relative_errors(keys, problem.keys[0][:128]).max() < 0.3


@pytest.mark.parametrize("use_ptx", [True, False])
def test_both_triton_lookups_decode_every_byte(triton_device, use_ptx):
    from tq_kernels.gpu.device import lookup_is_right

    assert lookup_is_right(torch.device(triton_device), use_ptx)
