"""`python -m tq_kernels.gpu.budget`: compile with no GPU, and check the machine code."""

import argparse
import itertools
import multiprocessing
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
import triton

from tq_core import Segment
from tq_kernels.gpu.coded import attend_pages
from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.launch import Launch, attend_launches, read_launches, store_launches
from tq_kernels.gpu.offline import compile_kernel, compile_launch
from tq_kernels.layout import PageLayout
from tq_kernels.paged import Scoring
from tq_kernels.synthetic import Problem, Shape

ARCHITECTURES = (80, 89, 90, 120)

SHARED_BYTES = 99 * 1024
"""The most that one program may use on the smallest supported GPUs (sm_86, sm_89, sm_120)."""

LOOP_BUDGETS = {4: (28, 17), 3: (26, 12), 2: (26, 12)}
"""By bits: the decode loop's warp instructions per token and KV head, and those of them on the
integer pipe, for sm_90, head size 128 and four query heads per KV head."""

_CHUNK = 128


class Case(NamedTuple):
    arch: int
    name: str
    shape: Shape
    new_tokens: int = 1
    store: bool = False
    """The store takes most of the compile time, and does not depend on the number of queries."""
    budget: tuple[int, int] | None = None
    rules: bool = False
    use_ptx: bool = True


def _shape(head_dim: int = 128, bits: int = 4, **options: Any) -> Shape:
    return Shape.uniform(head_dim, bits, **{"dtype": torch.bfloat16, **options})


def _latent(heads: int, bits: int = 4) -> Shape:
    return Shape.latent(heads, bits, dtype=torch.bfloat16)


def _mixed(keys: tuple[Segment, ...], values: tuple[Segment, ...]) -> Shape:
    return Shape(PageLayout(keys, values), dtype=torch.bfloat16)


def _cases(everything: bool) -> Iterator[Case]:
    for arch in ARCHITECTURES:
        for bits, budget in LOOP_BUDGETS.items():
            if everything or bits == 4 or arch == 90:
                name, store = f"{bits}-bit decode", everything or bits == 4
                yield Case(arch, name, _shape(128, bits), 1, store, budget if arch == 90 else None)
        yield Case(arch, "prefill", _shape(), _CHUNK, store=everything or arch == 90)
        if everything or arch == 80:
            yield Case(arch, "float16 decode", _shape(dtype=torch.float16), store=True)
            yield Case(arch, "float16 prefill", _shape(dtype=torch.float16), _CHUNK)
        if everything or arch == 90:
            yield Case(arch, "window, cap and sinks", _shape(), rules=True)
            yield Case(arch, "portable look-up", _shape(), use_ptx=False)
            yield Case(arch, "4 speculative tokens", _shape(), 4)
            yield Case(arch, "MLA, 16 heads", _latent(16))
        if everything:
            yield Case(arch, "1-bit decode", _shape(128, 1), store=True)
            yield Case(arch, "8 speculative tokens", _shape(), 8)
            yield from _other_shapes(arch)


def _other_shapes(arch: int) -> Iterator[Case]:
    for group in 1, 16:
        yield Case(arch, f"group of {group}", _shape(group=group))
    for heads in 32, 64, 128:
        yield Case(arch, f"MLA, {heads} heads", _latent(heads))
    split = Segment(32, 4), Segment(96, 2)
    shapes = {
        **{f"head {head_dim}": _shape(head_dim) for head_dim in (64, 80, 96, 192, 256, 512)},
        **{f"{bits}-bit MLA": _latent(16, bits) for bits in (4, 3, 2)},
        "192 and 128": _mixed((Segment(192, 4),), (Segment(128, 3),)),
        "two segments": _mixed(split, split),
    }
    for name, shape in shapes.items():
        yield Case(arch, f"{name} decode", shape, store=True)
        yield Case(arch, f"{name} prefill", shape, _CHUNK, store=True)


def _launches(case: Case, problem: Problem, gpu: Gpu) -> list[Launch]:
    """A decode step stores in its first launch. A chunk stores, and reads history, apart."""
    query, key, value, cache, batch, scoring = problem.last_step()
    out, fused = query.new_empty(*query.shape[:2], cache.values.dim), case.new_tokens == 1
    step = query, key, value, cache, batch, scoring, out
    launches = attend_launches(*step, gpu=gpu, store=case.store and fused)
    if not fused and case.store:
        launches += store_launches(key, value, cache, batch)
    if case.new_tokens == _CHUNK:
        slab = cache.recent.new_empty(_CHUNK, cache.num_kv_heads, cache.recent.shape[-1])
        launches += read_launches(cache, batch, 0, 0, slab, gpu=gpu)
    return launches


def _check(case: Case) -> list[tuple[str, bool]]:
    """A line for each launch, and whether it is within its limits."""
    problem = Problem(case.shape, [256, 256], history=256 - case.new_tokens)
    if case.rules:
        problem.scoring = Scoring(1.0, 100, 30.0, torch.zeros(problem.queries[0].shape[1]))
    gpu, lines = Gpu(case.arch, 132, case.use_ptx), []
    for launch in _launches(case, problem, gpu):
        code = compile_launch(launch, case.arch)
        line = (
            f"sm_{case.arch:<4}{case.name:22}{launch.kernel.__name__:17}{code.registers:3} "
            f"registers{code.shared_bytes:7} B shared{code.spilled_bytes:5} B spilled"
        )
        passed = not code.spilled_bytes and code.shared_bytes <= SHARED_BYTES
        if case.budget and launch.kernel is attend_pages:
            per_token = launch.options["num_warps"] / launch.options["TILE"]
            total, integer = len(code.main_loop) * per_token, code.integer_instructions * per_token
            line += (
                f", loop {total:.2f} of {case.budget[0]}, integer {integer:.2f} of {case.budget[1]}"
            )
            passed &= 0 < total <= case.budget[0] and integer <= case.budget[1]
        lines.append((line, passed))
    return lines


def _check_reuse(arch: int) -> list[tuple[str, bool]]:
    """Triton specialises on integers that are 1 or multiples of 16, so these try both kinds."""
    case, gpu, kernels = Case(arch, "", _shape(), store=True), Gpu(arch, 132, True), set()
    for size, length in (2, 256), (1, 60), (16, 1024), (3, 100_001):
        problem = Problem(case.shape, [length] * size, history=length - 1)
        kernels |= {compile_kernel(launch, arch).hash for launch in _launches(case, problem, gpu)}
    return [(f"sm_{arch:<4}decode at four lengths takes {len(kernels)} kernels", len(kernels) == 3)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every shape on every architecture")
    parser.add_argument("--arch", type=int, nargs="+", default=ARCHITECTURES, choices=ARCHITECTURES)
    arguments, verdicts = parser.parse_args(), []
    print("Triton", triton.__version__)
    cases = [case for case in _cases(arguments.all) if case.arch in arguments.arch]
    workers, context = torch.get_num_threads(), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, torch.set_num_threads, (1,)) as pool:
        for lines in itertools.chain(pool.map(_check, cases), map(_check_reuse, arguments.arch)):
            for line, passed in lines:
                print(line if passed else f"{line}  FAILED", flush=True)
                verdicts.append(passed)
    print(f"{sum(verdicts)} passed, {verdicts.count(False)} failed")
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
