"""Checks the machine code model on kernels with obvious costs, and against the emulator."""

import pytest
import torch
import triton
import triton.language as tl

from emulated_gpu import emulated_kernels
from kernel_budget.cycles import DRAM, L1, CodePath, serial_cycles
from kernel_budget.estimate import DRAM_BYTES_PER_US, BlockGroup, LaunchWorkload, estimate
from kernel_budget.machine_code import _local_path, compile_launch
from kernel_budget.step import launches
from kernel_budget.workloads import StepSpec, task_costs
from tq_kernels.gpu import launch
from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.work import Task
from tq_kernels.synthetic import Problem, Shape


@triton.jit
def chase(links, out):
    at = tl.load(links)
    while at > 0:
        at = tl.load(links + at)
    tl.store(out, at)


@pytest.fixture(scope="module")
def code():
    tensors = (torch.zeros(4, dtype=torch.int32),) * 2
    return compile_launch(launch.KernelLaunch(chase, (1, 1, 1), tensors, {}), 90)


@pytest.mark.parametrize(("latencies", "latency"), [({}, DRAM), ({"chase": L1}, L1)])
def test_each_dependent_load_costs_its_latency(code, latencies, latency):
    few, many = (
        serial_cycles(code.body, CodePath({"chase.at": n}, (), latencies)) for n in (2, 102)
    )
    assert latency < (many - few) / 100 < latency + 60


def test_a_loop_that_the_workload_does_not_know_is_an_error(code):
    with pytest.raises(KeyError, match=r"chase\.at"):
        serial_cycles(code.body, CodePath({}))


def test_a_kernel_cached_by_another_checkout_is_read_from_this_one():
    assert _local_path("/elsewhere/src/tq_kernels/gpu/launch.py") == launch.__file__
    assert _local_path(__file__) == __file__


def test_the_tightest_limit_decides(code):
    code_path = CodePath({"chase.at": 10})
    waves = estimate(code, LaunchWorkload([BlockGroup(100_000, code_path, 0)], 0))
    stream = estimate(code, LaunchWorkload([BlockGroup(1, code_path, 0)], 1e9))
    assert (waves.limit, stream.limit) == ("latency", "DRAM")
    assert stream.microseconds == pytest.approx(1e9 / DRAM_BYTES_PER_US, rel=0.02)


def test_the_model_divides_the_work_as_the_device_does():
    spec = StepSpec(Shape.uniform(32, num_kv_heads=1), (3000, 33, 97, 700), layers=1)
    plan = launches("attend", spec, Gpu(90, 2, True))[0]
    problem = Problem(spec.shape, spec.lengths)
    batch = problem.step([n - 1 for n in spec.lengths], spec.lengths)[3]
    work, sequences, *counts = plan.arguments
    work = work._replace(tasks=torch.zeros_like(work.tasks, device="cpu"))
    lengths = {name: getattr(batch, name) for name in ("query_starts", "seq_lens", "exact_starts")}
    with emulated_kernels():
        plan = plan._replace(arguments=(work, sequences._replace(**lengths), *counts))
        launch.run([plan], torch.device("cpu"))
    ends = [Task(*fields).end_cost for fields in work.tasks.tolist()]
    assert task_costs(spec, len(ends)) == [0, *ends]
