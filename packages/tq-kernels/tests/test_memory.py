"""Extra memory depends on the step, and never on the history."""

import pytest
import torch
from torch.profiler import profile

from tq_kernels import attend, read, reference, scratch_bytes, step, store
from tq_kernels.gpu import launch
from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.launcher import Launcher
from tq_kernels.gpu.memory import MappedQueries, PartialAttention
from tq_kernels.gpu.work import WorkList
from tq_kernels.synthetic import Problem, Shape

NARROW = Shape.uniform(32, num_kv_heads=1, group=2)


def allocated_by(function, *arguments, **options):
    """Returns the sum of all allocations on the CPU, which bounds their peak, or the GPU's peak."""
    if any(torch.is_tensor(x) and x.is_cuda for x in arguments):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        function(*arguments, **options)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as trace:
        function(*arguments, **options)
    return sum(max(0, event.self_cpu_memory_usage) for event in trace.events())


@pytest.fixture(autouse=True)
def tables(device):
    """The first step allocates the kernels' tables."""
    step(*Problem(NARROW, [1], device).last_step())


@pytest.fixture
def gpu_scratch(monkeypatch):
    """Measures the most scratch that one launch of `attend` holds, exact results included."""

    def held(*groups):
        scratch = (g for g in groups if isinstance(g, MappedQueries | PartialAttention | WorkList))
        tensors = {id(x): x for group in scratch for x in group if torch.is_tensor(x)}
        return sum(tensor.nbytes for tensor in tensors.values())

    def measure(gpu, query, key, value, cache, batch, scoring):
        recorded, out = [], query.new_empty(*query.shape[:2], cache.values.dim)
        with monkeypatch.context() as patch:
            patch.setattr(launch, "run", lambda launches, _: recorded.extend(launches))
            Launcher(query.device, gpu).attend(query, key, value, cache, batch, scoring, out)
        _, exact, *_ = recorded[1].arguments
        return max(held(exact, *each.arguments) for each in recorded)

    return measure


@pytest.mark.parametrize("new_tokens", [1, 256])
def test_extra_memory_is_the_same_for_a_4k_and_a_128k_history(device, gpu_scratch, new_tokens):
    def measure(length):
        arguments = Problem(NARROW, [length], device, history=length - new_tokens).last_step()
        query, _, _, cache, batch, _ = arguments
        out = torch.empty_like(query)
        return (
            allocated_by(step, *arguments, out),
            gpu_scratch(Gpu(90, 132, True), *arguments),
            allocated_by(lambda _: read(cache, batch, 0, length - 2048, length - 1024), out),
        )

    short = measure(4096)
    assert min(short) > 0
    assert short == measure(131_072)


def test_200_000_tokens_are_stored_and_scored_in_chunks_with_flat_extra_memory(device):
    """Only each chunk's last queries are scored, which keeps the time linear."""
    length, chunk, scored, needle = 200_000, 20_000, 32, 70_001
    problem, allocations = Problem(NARROW, [length], device), set()
    problem.keys[0][needle] *= 4
    problem.queries[0][-1] = problem.keys[0][needle]
    for end in range(chunk, length + 1, chunk):
        _, key, value, batch = problem.step([end - chunk], [end - scored])
        storing = allocated_by(store, key, value, problem.cache, batch)
        *tensors, batch = problem.step([end - scored], [end])
        arguments, out = (*tensors, problem.cache, batch, problem.scoring), tensors[0].clone()
        scoring = allocated_by(attend, *arguments, out)
        if end < length:
            store(*tensors[1:], problem.cache, batch)
        allocations.add((storing, scoring))
    assert len(allocations) == 1

    reference.attend(*arguments, expected := torch.empty_like(out))
    assert (out - expected).norm() < 0.02 * expected.norm()
    wanted = problem.values[0][needle]
    assert (out[-1] - wanted).norm(dim=-1).max() < 0.25 * wanted.norm()


@pytest.mark.parametrize(
    "shape",
    [
        Shape.uniform(128, num_kv_heads=8),
        Shape.uniform(64, 2, num_kv_heads=3, group=1),
        Shape.uniform(256, num_kv_heads=1, group=7),
        Shape.latent(16),
    ],
)
def test_scratch_bytes_bounds_every_batch_up_to_the_longest_prefill(shape, gpu_scratch):
    """From a dummy run's one token to the largest speculative batch, on the largest GPU too."""
    for size, new_tokens in (1, 1), (1, 127), (1, 8192), (3, 17), (256, 1), (256, 8):
        problem = Problem(shape, [131_072] * size, "meta", history=131_072 - new_tokens)
        query, _, _, cache, *_ = arguments = problem.last_step()
        bound = scratch_bytes(query, size, cache.keys, cache.values)
        for gpu in Gpu(89, 24, True), Gpu(120, 188, True):
            assert 0 < gpu_scratch(gpu, *arguments) <= bound
