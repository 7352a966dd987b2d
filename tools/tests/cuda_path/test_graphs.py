"""The recorded graphs must go wrong in the same ways as CUDA's, or they would hide faults."""

import pytest
import torch
import triton
import triton.language as tl

from tq_kernels.gpu import launch


@triton.jit
def square(source, target, SIZE: tl.constexpr):
    values = tl.load(source + tl.arange(0, SIZE))
    tl.store(target + tl.arange(0, SIZE), values * values)


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.inference_mode(), torch.cuda.graph(graph):
        return graph, function()


def test_a_replay_reads_new_contents_and_writes_to_the_captured_addresses():
    source = torch.zeros(4)
    graph, result = captured(lambda: (source + 1)[:2].mul_(2))
    address = result.data_ptr()
    source.fill_(3)
    graph.replay()
    assert result.tolist() == [8, 8]
    assert result.data_ptr() == address


def test_a_replay_sees_neither_new_tensors_nor_new_host_values():
    inputs = {"values": torch.ones(4), "lengths": torch.tensor([2])}
    graph, total = captured(lambda: inputs["values"][: inputs["lengths"].tolist()[0]].sum())
    inputs["values"] = torch.zeros(4)
    inputs["lengths"].fill_(4)
    graph.replay()
    assert total == 2


def test_a_capture_changes_nothing_until_it_is_replayed():
    counter = torch.zeros(1)
    graph, _ = captured(lambda: counter.add_(1))
    assert counter == 0
    graph.replay()
    graph.replay()
    assert counter == 2


def test_scratch_keeps_nothing_from_one_replay_to_the_next():
    graph, scratch = captured(lambda: torch.empty(4))
    with torch.inference_mode():
        scratch.zero_()
    graph.replay()
    assert scratch.isnan().all()


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.Tensor.nonzero, bool, int])
def test_waiting_for_the_device_fails_a_capture(wait):
    value = torch.ones(1)
    with pytest.raises(RuntimeError, match="graph capture forbids"):
        captured(lambda: wait(value))
    assert not torch.cuda.is_current_stream_capturing()


def test_a_foreign_triton_kernel_is_recorded_and_computes_in_bfloat16():
    source, target = torch.linspace(-3, 3, 16).bfloat16(), torch.zeros(16).bfloat16()
    graph, _ = captured(lambda: square[(1,)](source, target, 16))
    assert not target.any()
    graph.replay()
    assert torch.equal(target, source * source)


def test_our_launches_are_recorded_and_run_on_the_emulator(monkeypatch):
    monkeypatch.setattr(square.fn, "__module__", "tq_kernels.example")
    source, target = torch.arange(16.0), torch.zeros(16)
    launches = [launch.KernelLaunch(square, (1, 1, 1), (source, target), {"SIZE": 16})]
    emulator = triton.runtime.driver.active
    before = emulator.launches
    graph, _ = captured(lambda: launch.run(launches, source.device))
    assert emulator.launches == before
    graph.replay()
    assert emulator.launches == before + 1
    assert torch.equal(target, source * source)
