"""Compiles every launch of many shapes for real GPUs, and checks its registers and memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kernel_budget.cycles import CodePath, pipe_cycles
from kernel_budget.estimate import resident_blocks
from kernel_budget.machine_code import Loop, SassInstruction, compile_kernel, compile_launch
from kernel_budget.step import launches
from kernel_budget.workloads import StepSpec
from tq_core import Segment
from tq_kernels import PageLayout, Scoring
from tq_kernels.gpu.coded import attend_pages
from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.launch import KernelLaunch
from tq_kernels.synthetic import Shape

ARCHITECTURES = (80, 89, 90, 100, 120)

SHARED_BYTES = 99 * 1024
"""One program may use at most this on the smallest supported GPUs (sm_86, sm_89, sm_120)."""

LOOP_BUDGETS = {4: (28, 17), 3: (26, 12), 2: (26, 12)}
"""These limit the decode loop's warp instructions per token and KV head, by bits.

Each pair is the total and the part on the integer pipe, for sm_90, head size 128 and four query
heads per KV head.
"""

_CHUNK = 128
_MULTIPROCESSORS = 132

Verdict = tuple[str, bool]


class BudgetCase(NamedTuple):
    """Describes one step to compile. `budget` is an entry of `LOOP_BUDGETS`."""

    arch: int
    name: str
    shape: Shape
    new_tokens: int = 1
    budget: tuple[int, int] | None = None
    all_scoring_options: bool = False
    use_ptx: bool = True


def grouped(head_dim: int = 128, bits: int = 4, **options: Any) -> Shape:
    """Returns a shape with grouped-query attention, by default that of Llama-3.1-8B."""
    return Shape.uniform(head_dim, bits, **{"num_kv_heads": 8, "dtype": torch.bfloat16, **options})


def latent(heads: int = 16, bits: int = 4) -> Shape:
    return Shape.latent(heads, bits, dtype=torch.bfloat16)


def _mixed(keys: tuple[Segment, ...], values: tuple[Segment, ...]) -> Shape:
    return Shape(PageLayout(keys, values), dtype=torch.bfloat16)


def cases(arch: int, everything: bool) -> Iterator[BudgetCase]:
    for bits, budget in LOOP_BUDGETS.items():
        if everything or bits == 4 or arch == 90:
            name = f"{bits}-bit decode"
            yield BudgetCase(arch, name, grouped(128, bits), budget=budget if arch == 90 else None)
    yield BudgetCase(arch, "prefill", grouped(), _CHUNK)
    if everything or arch == 80:
        yield BudgetCase(arch, "float16 decode", grouped(dtype=torch.float16))
        yield BudgetCase(arch, "float16 prefill", grouped(dtype=torch.float16), _CHUNK)
    if everything or arch == 90:
        yield BudgetCase(arch, "window, cap and sinks", grouped(), all_scoring_options=True)
        yield BudgetCase(arch, "portable look-up", grouped(), use_ptx=False)
        yield BudgetCase(arch, "4 speculative tokens", grouped(), 4)
        yield BudgetCase(arch, "MLA, 16 heads", latent())
    if everything:
        yield BudgetCase(arch, "1-bit decode", grouped(128, 1))
        yield BudgetCase(arch, "8 speculative tokens", grouped(), 8)
        yield from _other_shapes(arch)


def _other_shapes(arch: int) -> Iterator[BudgetCase]:
    for group in 1, 16:
        yield BudgetCase(arch, f"group of {group}", grouped(group=group))
    for heads in 32, 64, 128:
        yield BudgetCase(arch, f"MLA, {heads} heads", latent(heads))
    split = Segment(32, 4), Segment(96, 2)
    shapes = {
        **{f"head {head_dim}": grouped(head_dim) for head_dim in (64, 80, 96, 192, 256, 512)},
        **{f"{bits}-bit MLA": latent(16, bits) for bits in (4, 3, 2)},
        "192 and 128": _mixed((Segment(192, 4),), (Segment(128, 3),)),
        "two segments": _mixed(split, split),
    }
    for name, shape in shapes.items():
        yield BudgetCase(arch, f"{name} decode", shape)
        yield BudgetCase(arch, f"{name} prefill", shape, _CHUNK)


def _launches(case: BudgetCase, lengths: tuple[int, ...] = (256, 256)) -> list[KernelLaunch]:
    """Returns a decode step's launches, or a prefill chunk's separate attend, store and read."""
    spec = StepSpec(case.shape, lengths, case.new_tokens, layers=1)
    gpu, scoring = Gpu(case.arch, _MULTIPROCESSORS, case.use_ptx), None
    if case.all_scoring_options:
        heads = case.shape.num_kv_heads * case.shape.group
        scoring = Scoring(1.0, 100, 30.0, torch.zeros(heads, device="meta"))
    operations = ("attend", "store", "read") if case.new_tokens == _CHUNK else ("step",)
    return [each for name in operations for each in launches(name, spec, gpu, scoring)]


def _loops(body: list[SassInstruction | Loop]) -> Iterator[Loop]:
    for item in body:
        if isinstance(item, Loop):
            yield item
            yield from _loops(item.body)


def _count_products(loop: Loop) -> int:
    return sum(isinstance(i, SassInstruction) and i.name.endswith("MMA") for i in loop.body)


def _overlaps_loads(loop: Loop) -> bool:
    """Tests whether the pages are copied asynchronously, more than one trip before their use."""
    own = [item for item in loop.body if isinstance(item, SassInstruction)]
    is_copied = any(i.name == "LDGSTS" and "load_planes" in i.functions for i in own)
    waits = [i for i in own if i.name == "DEPBAR" and i.operands.split(",")[0].strip() == "SB0"]
    return is_copied and all(int(wait.operands.split(",")[1], 16) > 0 for wait in waits)


def check(case: BudgetCase) -> list[Verdict]:
    """Returns a line for each launch, and whether the launch is within its limits."""
    verdicts = []
    for launch in _launches(case):
        code = compile_launch(launch, case.arch)
        line = (
            f"sm_{case.arch:<4}{case.name:22}{launch.kernel.__name__:17}{code.registers:3} "
            f"registers{code.shared_bytes:7} B shared{code.spilled_bytes:5} B spilled"
        )
        passed = not code.spilled_bytes and code.shared_bytes <= SHARED_BYTES
        if launch.kernel is attend_pages:
            # Equal shares end together only if all programs run at once, and those with few
            # rows keep up with memory only if they load while they work.
            programs = launch.grid[0] * launch.grid[1]
            waves = programs / (_MULTIPROCESSORS * resident_blocks(code, case.arch))
            loop = max(_loops(code.body), key=_count_products)
            is_pipelined = launch.options["TILES"].value.rows > 16 or _overlaps_loads(loop)
            line += f", {waves:.2f} waves" + ("" if is_pipelined else ", loads not pipelined")
            passed &= waves <= 1 and is_pipelined
            if case.budget:
                busy = pipe_cycles(
                    loop.body, CodePath({}), code.warps / launch.options["TILES"].value.tokens
                )
                total, integer = busy["issue"], busy["integer"] / 2
                line += f", loop {total:.2f} of {case.budget[0]}"
                line += f", integer {integer:.2f} of {case.budget[1]}"
                passed &= total <= case.budget[0] and integer <= case.budget[1]
        verdicts.append((line, passed))
    return verdicts


def check_reuse(arch: int) -> list[Verdict]:
    """Checks that other batch sizes and lengths compile no new kernels.

    Triton specialises on integers that are 1 or multiples of 16, so the cases include both.
    """
    case, kernels = BudgetCase(arch, "", grouped()), set()
    for size, length in (2, 256), (1, 60), (16, 1024), (3, 100_001):
        step = _launches(case, (length,) * size)
        kernels |= {compile_kernel(launch, arch).hash for launch in step}
    line = f"sm_{arch:<4}decode at four lengths takes {len(kernels)} kernels"
    return [(line, len(kernels) == len(step))]
