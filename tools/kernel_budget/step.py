"""A whole step's launches, as the launcher makes them, and what they are estimated to take."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import torch

from kernel_budget import estimate as h100
from kernel_budget.machine_code import MachineCode, compile_launch
from kernel_budget.workloads import Traffic, workload
from tq_kernels import Scoring
from tq_kernels.gpu import launch
from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.launcher import Launcher
from tq_kernels.synthetic import Problem

H100 = Gpu(90, h100.MULTIPROCESSORS, use_ptx=True)


class Timed(NamedTuple):
    """One kind of launch. `per_layer` is how many there are for each layer."""

    name: str
    code: MachineCode
    estimate: h100.Estimate
    per_layer: float

    @property
    def microseconds(self) -> float:
        return self.estimate.microseconds * self.per_layer


@contextlib.contextmanager
def _recording() -> Iterator[list[launch.Launch]]:
    recorded: list[launch.Launch] = []
    with mock.patch.object(launch, "run", lambda launches, _: recorded.extend(launches)):
        yield recorded


def launches(
    operation: str, traffic: Traffic, gpu: Gpu, scoring: Scoring | None = None
) -> list[launch.Launch]:
    """Of `step`, `attend`, `store` or `read` in every layer. No tensor needs any memory."""
    longest = max(traffic.lengths)
    lengths = [longest] * len(traffic.lengths)
    problem = Problem(traffic.shape, lengths, "meta", history=longest - traffic.new)
    query, key, value, cache, batch, usual = problem.last_step()
    out = query.new_empty(*query.shape[:2], cache.values.dim)
    launcher = Launcher(torch.device("meta"), gpu)
    with _recording() as recorded:
        for _ in range(traffic.layers):
            if operation == "store":
                launcher.store(key, value, cache, batch)
            elif operation == "read":
                slab = key.new_empty(problem.history, cache.num_kv_heads, cache.recent.shape[-1])
                launcher.read(cache, batch, 0, 0, slab)
            else:
                getattr(launcher, operation)(query, key, value, cache, batch, scoring or usual, out)
        launcher.encode()
    return recorded


def time_layer(operation: str, traffic: Traffic) -> list[Timed]:
    """A layer's launches on an H100, with its share of those that the layers have in common."""
    kinds: dict[object, list[launch.Launch]] = {}
    for each in launches(operation, traffic, H100):
        kinds.setdefault((each.kernel, each.grid), []).append(each)
    timed = []
    for first, *rest in kinds.values():
        code = compile_launch(first, H100.arch)
        estimate = h100.estimate(code, workload(first, traffic))
        timed.append(Timed(first.kernel.__name__, code, estimate, (1 + len(rest)) / traffic.layers))
    return timed


def flash_attention_microseconds(traffic: Traffic, fp8: bool = False) -> float:
    nbytes = sum(traffic.lengths) * traffic.shape.num_kv_heads * traffic.exact_token_bytes
    nbytes //= 2 if fp8 else 1
    return h100.FLASH_ATTENTION_FIXED_US + nbytes / h100.DRAM_BYTES_PER_US
