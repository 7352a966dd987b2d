"""Records the launches that the launcher makes for a whole step, and estimates their times."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import torch

from kernel_budget import estimate as h100
from kernel_budget.machine_code import MachineCode, compile_launch
from kernel_budget.workloads import StepSpec, workload
from tq_kernels import Scoring
from tq_kernels.gpu import launch
from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.launcher import Launcher
from tq_kernels.synthetic import Problem

H100 = Gpu(90, h100.MULTIPROCESSORS, use_ptx=True)


class TimedLaunch(NamedTuple):
    """Holds the estimate for one kind of launch, which runs `per_layer` times for each layer."""

    name: str
    code: MachineCode
    estimate: h100.LaunchEstimate
    per_layer: float

    @property
    def microseconds(self) -> float:
        return self.estimate.microseconds * self.per_layer


@contextlib.contextmanager
def _recording() -> Iterator[list[launch.KernelLaunch]]:
    recorded: list[launch.KernelLaunch] = []
    with mock.patch.object(launch, "run", lambda launches, _: recorded.extend(launches)):
        yield recorded


def launches(
    operation: str, spec: StepSpec, gpu: Gpu, scoring: Scoring | None = None
) -> list[launch.KernelLaunch]:
    """Returns the launches of `step`, `attend`, `store` or `read` in every layer.

    The tensors are on the meta device, so they take no memory.
    """
    longest = max(spec.lengths)
    lengths = [longest] * len(spec.lengths)
    problem = Problem(spec.shape, lengths, "meta", history=longest - spec.new)
    query, key, value, cache, batch, default_scoring = problem.last_step()
    out = query.new_empty(*query.shape[:2], cache.values.dim)
    launcher = Launcher(torch.device("meta"), gpu)
    with _recording() as recorded:
        for _ in range(spec.layers):
            if operation == "store":
                launcher.store(key, value, cache, batch)
            elif operation == "read":
                slab = key.new_empty(problem.history, cache.num_kv_heads, cache.recent.shape[-1])
                launcher.read(cache, batch, 0, 0, slab)
            else:
                getattr(launcher, operation)(
                    query, key, value, cache, batch, scoring or default_scoring, out
                )
        launcher.encode()
    return recorded


def time_layer(operation: str, spec: StepSpec) -> list[TimedLaunch]:
    """Estimates a layer's launches on an H100, with its share of those common to all layers."""
    kinds: dict[object, list[launch.KernelLaunch]] = {}
    for each in launches(operation, spec, H100):
        kinds.setdefault((each.kernel, each.grid), []).append(each)
    timed = []
    for first, *rest in kinds.values():
        code = compile_launch(first, H100.arch)
        estimate = h100.estimate(code, workload(first, spec))
        timed.append(
            TimedLaunch(first.kernel.__name__, code, estimate, (1 + len(rest)) / spec.layers)
        )
    return timed


def flash_attention_microseconds(spec: StepSpec, fp8: bool = False) -> float:
    nbytes = sum(spec.lengths) * spec.shape.num_kv_heads * spec.exact_token_bytes
    if fp8:
        nbytes //= 2
    return h100.FLASH_ATTENTION_FIXED_US + nbytes / h100.DRAM_BYTES_PER_US
