"""Launch configurations of the GPU decode kernel, to time beside the usual one."""

import functools
import itertools
from collections.abc import Callable

import torch

from tq_eval.bench.timing import Calls
from tq_kernels.gpu import interpreter, launch, tuning
from tq_kernels.gpu.device import inspect_device
from tq_kernels.synthetic import Problem


def configurations(problems: list[Problem], full: bool) -> dict[str, Callable[[], Calls]]:
    """Without a GPU the launches run in Triton's interpreter, as a rehearsal."""
    device = problems[0].cache.pages.device
    gpu = inspect_device(device) if device.type == "cuda" else interpreter.start()
    usual = tuning.paging(problems[0].cache, problems[0].shape.group, gpu)
    grid = itertools.product((32, 64), (3, 5), (8, 12, 16, 24)) if full else [(64, 3, 8)]
    others = (
        usual._replace(tile=tile, stages=stages, occupancy=warps) for tile, stages, warps in grid
    )

    def build(paging: tuning.Paging) -> Calls:
        steps = (problem.last_step() for problem in problems)
        plans = (
            launch.attend_launches(*step, torch.empty_like(step[0]), gpu=gpu, paging=paging)
            for step in steps
        )
        return [functools.partial(launch.run, launches, device) for launches in plans]

    return {
        f"{paging}{' (usual)' * (paging == usual)}": functools.partial(build, paging)
        for paging in (usual, *others)
    }
