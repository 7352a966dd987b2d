"""Tests what the layers of a forward pass share on a GPU: the work list and the encoder."""

import functools
import json
from dataclasses import replace

import pytest
import torch
import triton
from comparing import TOLERANCE, assert_same_store, check_attention, relative_errors, with_history
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tq_core import Segment
from tq_kernels import ForwardPass, PageLayout, Scoring, attend, gpu, reference, step
from tq_kernels.gpu import launch, launcher, queue
from tq_kernels.gpu.work import TASK_COST, Task
from tq_kernels.synthetic import Problem, Shape

SMALL = Shape.uniform(32, num_kv_heads=1)


@pytest.fixture
def launched(triton_device, monkeypatch):
    """Collects the launches as they run."""
    seen, run = [], launch.run

    def spy(launches, device):
        seen.extend(launches)
        run(launches, device)

    monkeypatch.setattr(launch, "run", spy)
    return seen


def count(launches, name):
    return sum(each.kernel.__name__ == name for each in launches)


@pytest.mark.parametrize("window", [1, 20])
@pytest.mark.parametrize(("queue_bytes", "encodings"), [(1 << 20, 1), (2048, 2)])
def test_layers_of_different_widths_share_one_plan_and_one_encoding(
    triton_device, launched, monkeypatch, window, queue_bytes, encodings
):
    monkeypatch.setattr(queue, "QUEUE_BYTES", queue_bytes)
    starts, ends = [190, 62], [192, 64]
    layouts = [
        PageLayout((Segment(32, k),), (Segment(32, v),)) for k, v in [(4, 4), (2, 2), (3, 1)]
    ]
    shapes = [replace(SMALL, layout=layout, window=window) for layout in layouts]
    layers, expected_layers = (
        [with_history(s, starts, ends, triton_device) for s in shapes] for _ in "ab"
    )
    forward, batch = ForwardPass(), layers[0].step(starts, ends)[3]
    for layer, expected_layer in zip(layers, expected_layers, strict=True):
        query, key, value, _ = layer.step(starts, ends)
        arguments = query, key, value, expected_layer.cache, batch, layer.scoring
        reference.attend(*arguments, expected := torch.empty_like(query))
        reference.store(key, value, expected_layer.cache, batch)
        out = forward.attend(query, key, value, layer.cache, batch, layer.scoring, store=True)
        assert relative_errors(out, expected).max() < TOLERANCE
        # A compiled model reuses its buffers before the pass ends.
        key.fill_(torch.nan), value.fill_(torch.nan)
    forward.encode()
    assert (count(launched, "plan_work"), count(launched, "encode_queue")) == (1, encodings)
    for layer, expected_layer in zip(layers, expected_layers, strict=True):
        assert_same_store(layer.cache, expected_layer.cache, batch)


@pytest.mark.parametrize("multiprocessors", [1, 3, 30])
def test_a_skewed_batch_may_be_cut_for_any_number_of_programs(
    triton_device, monkeypatch, multiprocessors
):
    planned = gpu.inspect_device(triton_device)._replace(multiprocessors=multiprocessors)
    monkeypatch.setattr(gpu, "inspect_device", lambda _: planned)
    starts = [70, 9000, 5, *[100] * 15]
    check_attention(SMALL, starts, [start + 1 for start in starts], triton_device)


def test_a_list_longer_than_one_search(triton_device):
    starts = [40] * 280
    check_attention(SMALL, starts, [41] * len(starts), triton_device)


def test_costs_too_large_for_32_bits_are_counted_in_several_pages(
    triton_device, launched, monkeypatch
):
    monkeypatch.setattr(launcher, "MAX_COST", 16)
    check_attention(SMALL, [1000, 300], [1001, 301], triton_device)
    assert launched[0].arguments[0].unit_shift == 2


@settings(derandomize=True, deadline=None, max_examples=15, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 90)), min_size=1, max_size=6))
def test_the_list_holds_every_row_once_with_the_pages_in_its_window(
    triton_device, monkeypatch, spans
):
    spans, window = [*spans, (0, 17)], 700
    problem = Problem(SMALL, [5100] * len(spans), triton_device)
    *tensors, batch = problem.step([s for s, _ in spans], [s + n for s, n in spans])
    with monkeypatch.context() as patch:
        recorded = []
        patch.setattr(launch, "run", lambda launches, _: recorded.extend(launches))
        attend(*tensors, problem.cache, batch, Scoring(1.0, sliding_window=window))
    launch.run(recorded[:1], triton_device)
    work, block_rows = recorded[0].arguments[0], recorded[0].options["ROWS"]

    rows, cost = [], 0
    for task in (Task(*fields) for fields in work.tasks.tolist()):
        own = range(task.first_row, min(task.first_row + block_rows, task.end_row))
        rows += [(task.seq, row // SMALL.group + task.position_shift) for row in own]
        oldest = task.first_row // SMALL.group + task.position_shift - window + 1
        coded = range(max(oldest, SMALL.num_sinks), batch.exact_starts[task.seq] if own else 0)
        assert range(task.low, task.high) == coded
        assert task.start_cost == cost
        cost += TASK_COST.value + len({position // 64 for position in coded})
        assert task.end_cost == cost
    positions = ((i, p) for i, (start, n) in enumerate(spans) for p in range(start, start + n))
    assert rows == [position for position in positions for _ in range(SMALL.group)]


@pytest.mark.parametrize("new_tokens", [1, 4])
def test_launches_replay_with_other_lengths_and_padding(triton_device, launched, new_tokens):
    """A GPU replays a CUDA graph. The emulator repeats the launches with the same arguments."""
    starts, shape = [300, 70, 0], replace(SMALL, window=20)
    ends = [300 + new_tokens, 70 + new_tokens, 0]
    problem, expected_layer = (Problem(shape, [*ends[:2], 4], triton_device) for _ in "ab")
    *tensors, batch = problem.step([0] * 3, [new_tokens] * 3)
    out = torch.empty_like(tensors[0])
    run = functools.partial(step, *tensors, problem.cache, batch, problem.scoring, out)
    run()
    replay = functools.partial(launch.run, list(launched), out.device)
    if out.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        replay = graph.replay

    _, key, value, history = problem.step([0] * 3, starts)
    problem.cache.pages.fill_(0xFF)
    for pool in problem.cache.recent, problem.cache.sinks, *tensors, out:
        pool.fill_(torch.nan)
    for cache in problem.cache, expected_layer.cache:
        reference.store(key, value, cache, history)
    *later_tensors, later = problem.step(starts, ends)
    for old, new in zip(tensors, later_tensors, strict=True):
        old[: len(new)] = new
    for name in "query_starts", "seq_lens", "exact_starts":
        getattr(batch, name).copy_(getattr(later, name))
    out.zero_()
    replay()

    expected = torch.empty_like(later_tensors[0])
    reference.attend(*later_tensors, expected_layer.cache, later, problem.scoring, expected)
    reference.store(*later_tensors[1:], expected_layer.cache, later)
    assert relative_errors(out[: len(expected)], expected).max() < TOLERANCE
    assert not out[len(expected) :].any()
    assert_same_store(problem.cache, expected_layer.cache, later)


def test_tritons_hooks_can_describe_every_kernel(launched, triton_device, monkeypatch):
    """vLLM installs such a hook to report kernels that are compiled while it serves."""
    described = []

    def hook(compile, **_):
        described.append(json.loads(compile["specialization_data"])["name"])
        return True

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", hook)
    # No other test uses this shape, so every kernel is new. The hook stops their compilation.
    shape = Shape(PageLayout((Segment(272, 4),), (Segment(272, 4),)), 1, 11, torch.float16)
    step(*Problem(shape, [100], triton_device, history=99).last_step())
    assert len(described) == len(launched) == 6
