import pytest
import torch
from torch.profiler import profile

from tq_kernels import attend, scratch_bytes
from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.launch import attend_launches
from tq_kernels.synthetic import Problem, Shape


def allocated_by(function):
    with profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as trace:
        function()
    return sum(max(0, event.self_cpu_memory_usage) for event in trace.events())


@pytest.mark.parametrize("new_tokens", [1, 256])
def test_extra_memory_is_the_same_for_a_4k_and_a_128k_history(new_tokens):
    def measure(length):
        problem = Problem(Shape.uniform(32, num_kv_heads=1, group=2), [length])
        query, key, value, batch = problem.step([length - new_tokens], [length])
        step = query, key, value, problem.cache, batch, problem.scoring, torch.empty_like(query)
        on_cpu = allocated_by(lambda: attend(*step))
        on_gpu = allocated_by(lambda: attend_launches(*step, gpu=Gpu(90, 132, True)))
        assert min(on_cpu, on_gpu) > 0
        assert on_gpu <= scratch_bytes(2 * new_tokens, problem.cache.keys, problem.cache.values)
        return on_cpu, on_gpu

    assert measure(4096) == measure(131_072)
