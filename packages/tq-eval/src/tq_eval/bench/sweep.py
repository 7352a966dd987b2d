"""Builds launch configurations of the GPU decode kernel, to time against the usual one."""

import functools
import itertools
from collections.abc import Sequence

import torch

from tq_eval.bench.passes import AttendArguments, forward_pass
from tq_eval.bench.timing import Calls, Candidates
from tq_kernels import gpu as kernels
from tq_kernels.gpu import tuning
from tq_kernels.gpu.launcher import Launcher


def configurations(steps: Sequence[AttendArguments], layers: int, full: bool) -> Candidates:
    query, _, _, cache, _, scoring = steps[0]
    gpu = kernels.inspect_device(query.device)
    usual = tuning.paging(cache, query.shape[1] // cache.num_kv_heads, scoring, gpu)
    grid = itertools.product((32, 64), (3, 5), (8, 12, 16)) if full else [(64, 3, 8)]
    others = (
        usual._replace(tile=tile, stages=stages, occupancy=warps) for tile, stages, warps in grid
    )

    def run_layer(launcher: Launcher, step: AttendArguments) -> None:
        launcher.step(*step, torch.empty_like(step.query))

    def build(paging: tuning.Paging) -> Calls:
        start = functools.partial(Launcher, query.device, gpu, paging)
        return forward_pass(steps, layers, start, run_layer)

    candidates: Candidates = {f"{usual} (usual)": functools.partial(build, usual)}
    for paging in others:
        if paging != usual:
            candidates[str(paging)] = functools.partial(build, paging)
    return candidates
