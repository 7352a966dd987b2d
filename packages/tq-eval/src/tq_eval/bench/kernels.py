"""`tq bench kernels`: attention over a compressed cache beside the fastest uncompressed one."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text
from torch.nn.functional import scaled_dot_product_attention

import tq_kernels
from tq_eval.bench import rivals
from tq_eval.bench.passes import LayerStep, forward_pass, last_step, with_own_memory
from tq_eval.bench.rivals import Call, Case
from tq_eval.bench.timing import Calls, Log
from tq_kernels.synthetic import Problem, Shape

WIDTHS = (4, 3, 2)
_MAX_COPIES = 64
_LATENCY = Case(1, 1024, 128)
"""Launches take most of this case's time, so its aim is a difference and not a ratio."""
_LAYERS = 32
"""On a GPU, the layers of the forward pass that is timed. They share two of its launches."""
_FP8_STAND_IN = "half the tokens,"
"""Without FlashInfer, FP8 is stood in for by bf16 on as many bytes, which has less to compute."""
_SKEW_TARGET = 1.2
_STEP_TARGETS = {
    Case(1, 8192, 128): {4: 0.9},
    Case(1, 32768, 128): {4: 1.8},
    Case(8, 8192, 128): {4: 2.3},
    Case(64, 2048, 128): {4: 2.9},
    Case(64, 32768, 128): {4: 3.7, 3: 4.4},
}
"""By case and bits, the speed-ups on a GPU that replace the plan's usual ones."""


@dataclass(frozen=True)
class Plan:
    """`targets` are speed-ups by bits: against the fastest uncompressed rival, and against FP8."""

    decode: tuple[Case, ...]
    skewed: Case
    scaling: tuple[Case, ...]
    sweep: tuple[Case, ...]
    prefill: Case
    chunk: int
    cold_bytes: int
    targets: dict[int, tuple[float, float | None]]


CPU = Plan(
    decode=tuple(Case(1, tokens, dim) for dim in (128, 64) for tokens in (8192, 32768)),
    skewed=Case(32, 1024, 128, longest=32768),
    scaling=tuple(Case(1, tokens, 128, kv_heads=2) for tokens in (20_000, 200_000)),
    sweep=(),
    prefill=Case(1, 4096, 128, kv_heads=2),
    chunk=512,
    cold_bytes=128 << 20,
    targets=dict.fromkeys(
        WIDTHS, (6 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 4, None)
    ),
)
GPU = Plan(
    decode=(
        *_STEP_TARGETS,
        Case(32, 8192, 128),
        Case(2, 131_072, 128),
        Case(256, 1024, 128),
        _LATENCY,
    ),
    skewed=Case(256, 1024, 128, longest=131_072),
    scaling=(),
    sweep=(Case(32, 8192, 128),),
    prefill=Case(1, 32768, 128),
    chunk=8192,
    cold_bytes=512 << 20,
    targets={4: (3, 1.5), 3: (3.7, 1.9), 2: (4.5, 2.3)},
)
_TINY = Case(2, 128, 32, kv_heads=1)
REHEARSAL = Plan(
    decode=(_TINY, _LATENCY),
    skewed=_TINY._replace(longest=512),
    scaling=(_TINY,),
    sweep=(_TINY,),
    prefill=_TINY._replace(batch=1),
    chunk=64,
    cold_bytes=0,
    targets=GPU.targets,
)


class _Bench:
    def __init__(self, plan: Plan, log: Log) -> None:
        self.plan, self.log, self.device = plan, log, log.device
        self.table = Table("case", "bits", "time", "fastest rival", "speed-up", "against FP8")

    def bandwidth(self) -> None:
        source = torch.zeros(
            max(2 * self.plan.cold_bytes, 1024), dtype=torch.uint8, device=self.device
        )
        copy = functools.partial(torch.empty_like(source).copy_, source)
        seconds = self.log.race(f"copy {source.nbytes} bytes", {"copy": lambda: [copy]})["copy"]
        rate = 2 * source.nbytes / seconds
        self.table.caption = f"Copying moves {rate / 1e9:.0f} GB/s, read plus written."

    def decode(self, case: Case) -> None:
        others = self._rivals(case)
        if self.device.type == "cuda" and not any(name.startswith("fp8") for name in others):
            halved = self._rivals(case._replace(tokens=case.tokens // 2))
            others |= {f"{_FP8_STAND_IN} {name}": build for name, build in halved.items()}
        seconds = self.log.race(f"decode, {case}", others | self._entrants(case))
        best = min(
            (n for n in seconds if n.startswith(("bf16", "float32"))), key=seconds.__getitem__
        )
        fp8 = min(
            (t for n, t in seconds.items() if n.startswith(("fp8", _FP8_STAND_IN))), default=0
        )
        kind = "" if any(name.startswith("fp8") for name in seconds) else " a stand-in"
        for bits, (target, fp8_target) in self.plan.targets.items():
            if (ours := seconds.get(f"{bits}-bit")) is None:
                continue
            if self.device.type == "cuda":
                target = _STEP_TARGETS.get(case, {}).get(bits, target)
            against_fp8 = f"{fp8 / ours:.2f}x{kind} (aim {fp8_target}x)" if fp8 else ""
            against_best = f"{seconds[best] / ours:.2f}x (aim {target}x)"
            if case == _LATENCY:
                against_best, against_fp8 = f"{(ours - seconds[best]) * 1e6:+.1f} µs (aim +10)", ""
            self.table.add_row(
                f"decode, {case}",
                str(bits),
                _microseconds(ours),
                f"{best}, {_microseconds(seconds[best])}",
                against_best,
                against_fp8 if fp8_target else "",
            )
        if rivals.BUILTIN in seconds:
            self.table.add_row(rivals.BUILTIN, "4", _microseconds(seconds[rivals.BUILTIN]))

    def skewed(self, case: Case) -> None:
        even = case._replace(tokens=sum(case.lengths) // case.batch, longest=None)
        entrants = {"even": self._entrants(even)["4-bit"], "skewed": self._entrants(case)["4-bit"]}
        rival, own = self.log.race(f"skewed, {case}", entrants).values()
        ratio = f"{own / rival:.2f}x its time (aim {_SKEW_TARGET}x)"
        self.table.add_row(
            f"skewed, {case}", "4", _microseconds(own), f"even, {_microseconds(rival)}", ratio
        )

    def scaling(self, case: Case) -> None:
        seconds = self.log.race(f"scaling, {case}", {"4-bit": self._entrants(case)["4-bit"]})[
            "4-bit"
        ]
        per_token = f"{seconds / case.tokens * 1e9:.1f} ns a token"
        self.table.add_row(f"scaling, {case}", "4", f"{_microseconds(seconds)}, {per_token}")

    def prefill(self, case: Case) -> None:
        problem = Problem(_shape(case, 4), [case.tokens], str(self.device))
        edges = itertools.pairwise(range(0, case.tokens + 1, self.plan.chunk))
        steps = [problem.step([start], [end]) for start, end in edges]

        def ours() -> None:
            for query, key, value, batch in steps:
                tq_kernels.attend(query, key, value, problem.cache, batch, problem.scoring)
                tq_kernels.store(key, value, problem.cache, batch)

        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        q, k, v = [
            x[0].transpose(0, 1)[None].to(dtype)
            for x in (problem.queries, problem.keys, problem.values)
        ]
        exact = functools.partial(
            scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True
        )
        name = f"prefill, {case}"
        entrants: dict[str, Callable[[], Calls]] = {
            "SDPA": lambda: [exact],
            "4-bit": lambda: [ours],
        }
        rival, own = self.log.race(name, entrants, graph=False).values()
        aim = " (aim 0.87x)" if self.device.type == "cuda" else ""
        self.table.add_row(
            name,
            "4",
            _microseconds(own),
            f"SDPA, {_microseconds(rival)}",
            f"{rival / own:.2f}x{aim}",
        )

    def sweep(self, case: Case, bits: int) -> None:
        from tq_eval.bench.sweep import configurations

        entrants = configurations(self._steps(case, bits), _LAYERS, full=self.plan is not REHEARSAL)
        seconds = self.log.race(f"sweep, {case}, {bits}-bit", entrants)
        best = min(seconds, key=seconds.__getitem__)
        self.table.add_row(f"fastest launch: {best}", str(bits), _microseconds(seconds[best]))

    def _copies(self, nbytes: float) -> int:
        return min(_MAX_COPIES, 1 + int(self.plan.cold_bytes // nbytes))

    def _rivals(self, case: Case) -> dict[str, Callable[[], Calls]]:
        return {
            name: functools.partial(self._cold, build, case.elements * size)
            for name, size, build in rivals.present(case, self.device)
        }

    def _cold(self, build: Callable[[], Call], nbytes: float) -> Calls:
        return [build() for _ in range(self._copies(nbytes))]

    def _steps(self, case: Case, bits: int) -> list[LayerStep]:
        copies = self._copies(case.elements * bits / 8)
        copies = min(copies, _LAYERS) if self.device.type == "cuda" else copies
        step = last_step(_shape(case, bits), case.lengths, self.device)
        return [step, *(with_own_memory(step) for _ in range(copies - 1))]

    def _entrants(self, case: Case) -> dict[str, Callable[[], Calls]]:
        """On a GPU the store is counted too, although the rivals' is not."""

        def build(bits: int) -> Calls:
            steps = self._steps(case, bits)
            if self.device.type == "cuda":
                return forward_pass(steps, _LAYERS)
            return [functools.partial(tq_kernels.attend, *step) for step in steps]

        return {f"{bits}-bit": functools.partial(build, bits) for bits in WIDTHS}

    def sections(self) -> Iterator[tuple[str, Callable[[], None]]]:
        yield "bandwidth", self.bandwidth
        for case in self.plan.decode:
            yield f"decode, {case}", functools.partial(self.decode, case)
        yield "skewed", functools.partial(self.skewed, self.plan.skewed)
        for case in self.plan.scaling:
            yield f"scaling, {case}", functools.partial(self.scaling, case)
        yield "prefill", functools.partial(self.prefill, self.plan.prefill)
        # The sweep is of the Triton kernels, so a rehearsal with no GPU leaves it out.
        swept = self.plan.sweep if self.device.type == "cuda" else ()
        for case, bits in itertools.product(swept, WIDTHS):
            yield f"sweep, {bits}-bit", functools.partial(self.sweep, case, bits)


def _shape(case: Case, bits: int) -> Shape:
    return Shape.uniform(
        case.head_dim, bits, num_kv_heads=case.kv_heads, group=case.group, dtype=torch.bfloat16
    )


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs"


def bench_kernels(json_path: Path | None, rehearse: bool) -> bool:
    """Whether everything ran. A missed target is a result, not a failure."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    plan = REHEARSAL if rehearse else GPU if device.type == "cuda" else CPU
    bench, console = _Bench(plan, Log(device, json_path)), Console()
    for name, section in track(list(bench.sections()), "Timing", console=Console(stderr=True)):
        with bench.log.isolated(name):
            section()
    console.print(Text(", ".join(f"{name} {value}" for name, value in bench.log.machine.items())))
    console.print(bench.table)
    for failure in bench.log.failures:
        console.print(Text(f"FAILED {failure['name']}: {failure['error']}"))
    return not bench.log.failures
