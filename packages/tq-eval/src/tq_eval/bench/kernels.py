"""`tq bench kernels` times attention over a compressed cache against uncompressed attention."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention

import tq_kernels
from tq_eval.bench import kernel_cases, rivals
from tq_eval.bench.kernel_cases import BIT_WIDTHS, AttentionCase, KernelSuite
from tq_eval.bench.passes import AttendArguments, forward_pass, last_step, with_own_memory
from tq_eval.bench.timing import Call, Calls, Candidates, Timings
from tq_eval.report.terminal import Table, print_line, print_tables, track
from tq_kernels.synthetic import Problem, Shape

_MAX_COPIES = 64
_LAYERS = 32
"""On a GPU a whole forward pass of this many layers is timed, since they share two launches."""
_FP8_STAND_IN = "half the tokens,"
"""Without FlashInfer, bf16 on half the tokens stands in for FP8: it reads as many bytes."""
_HEADINGS = ["case", "bits", "time", "fastest rival", "speed-up", "against FP8"]


class _KernelBenchmark:
    """Each section times some candidates, and adds rows to the table."""

    def __init__(self, suite: KernelSuite, timings: Timings) -> None:
        self.suite, self.timings, self.device = suite, timings, timings.device
        self.on_gpu = self.device.type == "cuda"
        self.rows: list[list[str]] = []
        self.caption = ""

    def sections(self) -> Iterator[tuple[str, Callable[[], None]]]:
        yield "bandwidth", self.bandwidth
        for case in self.suite.decode:
            yield f"decode, {case}", functools.partial(self.decode, case)
        yield "skewed", functools.partial(self.skewed, self.suite.skewed)
        for case in self.suite.scaling:
            yield f"scaling, {case}", functools.partial(self.scaling, case)
        yield "prefill", functools.partial(self.prefill, self.suite.prefill)
        # The sweep is of the Triton kernels, so a rehearsal with no GPU leaves it out.
        if self.on_gpu:
            for case, bits in itertools.product(self.suite.sweep, BIT_WIDTHS):
                yield f"sweep, {bits}-bit", functools.partial(self.sweep, case, bits)

    def bandwidth(self) -> None:
        nbytes = max(2 * self.suite.cold_bytes, 1024)
        source = torch.zeros(nbytes, dtype=torch.uint8, device=self.device)
        copy = functools.partial(torch.empty_like(source).copy_, source)
        seconds = self.timings.measure(f"copy {nbytes} bytes", {"copy": lambda: [copy]})["copy"]
        self.caption = f"Copying moves {2 * nbytes / seconds / 1e9:.0f} GB/s, read plus written."

    def decode(self, case: AttentionCase) -> None:
        candidates = self._rivals(case)
        if self.on_gpu and not any(name.startswith("fp8") for name in candidates):
            halved = self._rivals(case._replace(tokens=case.tokens // 2))
            candidates |= {f"{_FP8_STAND_IN} {name}": build for name, build in halved.items()}
        seconds = self.timings.measure(f"decode, {case}", candidates | self._compressed(case))
        uncompressed = [name for name in seconds if name.startswith(("bf16", "float32"))]
        best = min(uncompressed, key=seconds.__getitem__)
        for bits, target in self.suite.targets.items():
            if (elapsed := seconds.get(f"{bits}-bit")) is None:
                continue
            if case == kernel_cases.LATENCY_CASE:
                speedup = f"{(elapsed - seconds[best]) * 1e6:+.1f} µs (aim +10)"
                against_fp8 = ""
            else:
                aim = target.over_uncompressed
                if self.on_gpu:
                    aim = kernel_cases.GPU_CASE_TARGETS.get(case, {}).get(bits, aim)
                speedup = f"{seconds[best] / elapsed:.2f}x (aim {aim}x)"
                against_fp8 = _against_fp8(elapsed, seconds, target.over_fp8)
            rival = f"{best}, {_microseconds(seconds[best])}"
            self._add_row(f"decode, {case}", bits, elapsed, [rival, speedup, against_fp8])
        if rivals.BUILTIN in seconds:
            self._add_row(rivals.BUILTIN, 4, seconds[rivals.BUILTIN])

    def skewed(self, case: AttentionCase) -> None:
        """Times a batch with one long request against an even batch of as many tokens."""
        even_case = case._replace(tokens=sum(case.lengths) // case.batch, longest=None)
        candidates: Candidates = {
            "even": functools.partial(self._decode_calls, even_case, 4),
            "skewed": functools.partial(self._decode_calls, case, 4),
        }
        even, skewed = self.timings.measure(f"skewed, {case}", candidates).values()
        ratio = f"{skewed / even:.2f}x its time (aim {kernel_cases.SKEW_TARGET}x)"
        self._add_row(f"skewed, {case}", 4, skewed, [f"even, {_microseconds(even)}", ratio])

    def scaling(self, case: AttentionCase) -> None:
        name = f"scaling, {case}"
        build = functools.partial(self._decode_calls, case, 4)
        seconds = self.timings.measure(name, {"4-bit": build})["4-bit"]
        per_token = f"{seconds / case.tokens * 1e9:.1f} ns a token"
        self.rows.append([name, "4", f"{_microseconds(seconds)}, {per_token}"])

    def prefill(self, case: AttentionCase) -> None:
        problem = Problem(_shape(case, 4), [case.tokens], str(self.device))
        edges = itertools.pairwise(range(0, case.tokens + 1, self.suite.prefill_chunk))
        steps = [problem.step([start], [end]) for start, end in edges]

        def chunked_prefill() -> None:
            for query, key, value, batch in steps:
                tq_kernels.attend(query, key, value, problem.cache, batch, problem.scoring)
                tq_kernels.store(key, value, problem.cache, batch)

        dtype = torch.bfloat16 if self.on_gpu else torch.float32
        q, k, v = [
            x[0].transpose(0, 1)[None].to(dtype)
            for x in (problem.queries, problem.keys, problem.values)
        ]
        exact = functools.partial(
            scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True
        )
        name = f"prefill, {case}"
        candidates: Candidates = {"SDPA": lambda: [exact], "4-bit": lambda: [chunked_prefill]}
        sdpa, compressed = self.timings.measure(name, candidates, cuda_graph=False).values()
        aim = " (aim 0.87x)" if self.on_gpu else ""
        comparison = [f"SDPA, {_microseconds(sdpa)}", f"{sdpa / compressed:.2f}x{aim}"]
        self._add_row(name, 4, compressed, comparison)

    def sweep(self, case: AttentionCase, bits: int) -> None:
        from tq_eval.bench.sweep import configurations

        full = self.suite is not kernel_cases.REHEARSAL
        candidates = configurations(self._steps(case, bits), _LAYERS, full)
        seconds = self.timings.measure(f"sweep, {case}, {bits}-bit", candidates)
        best = min(seconds, key=seconds.__getitem__)
        self._add_row(f"fastest launch: {best}", bits, seconds[best])

    def _add_row(
        self, name: str, bits: int, seconds: float, comparison: list[str] | None = None
    ) -> None:
        self.rows.append([name, str(bits), _microseconds(seconds), *(comparison or [])])

    def _num_copies(self, nbytes: float) -> int:
        return min(_MAX_COPIES, 1 + int(self.suite.cold_bytes // nbytes))

    def _rivals(self, case: AttentionCase) -> Candidates:
        return {
            name: functools.partial(self._cold_calls, build, case.elements * element_bytes)
            for name, element_bytes, build in rivals.installed(case, self.device)
        }

    def _cold_calls(self, build: Callable[[], Call], nbytes: float) -> Calls:
        return [build() for _ in range(self._num_copies(nbytes))]

    def _compressed(self, case: AttentionCase) -> Candidates:
        return {
            f"{bits}-bit": functools.partial(self._decode_calls, case, bits) for bits in BIT_WIDTHS
        }

    def _decode_calls(self, case: AttentionCase, bits: int) -> Calls:
        """On a GPU the calls also store the new token, which the rivals' calls do not."""
        steps = self._steps(case, bits)
        if self.on_gpu:
            return forward_pass(steps, _LAYERS)
        return [functools.partial(tq_kernels.attend, *step) for step in steps]

    def _steps(self, case: AttentionCase, bits: int) -> list[AttendArguments]:
        num_copies = self._num_copies(case.elements * bits / 8)
        if self.on_gpu:
            num_copies = min(num_copies, _LAYERS)
        step = last_step(_shape(case, bits), case.lengths, self.device)
        return [step] + [with_own_memory(step) for _ in range(num_copies - 1)]


def _against_fp8(elapsed: float, seconds: dict[str, float], target: float | None) -> str:
    fp8_times = [t for name, t in seconds.items() if name.startswith(("fp8", _FP8_STAND_IN))]
    if not fp8_times or not target:
        return ""
    remark = "" if any(name.startswith("fp8") for name in seconds) else " a stand-in"
    return f"{min(fp8_times) / elapsed:.2f}x{remark} (aim {target}x)"


def _shape(case: AttentionCase, bits: int) -> Shape:
    return Shape.uniform(
        case.head_dim,
        bits,
        num_kv_heads=case.num_kv_heads,
        group=case.queries_per_kv,
        dtype=torch.bfloat16,
    )


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs"


def bench_kernels(json_path: Path | None, rehearse: bool) -> bool:
    """Prints the timings, and returns whether everything ran. A missed target is no failure."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if rehearse:
        suite = kernel_cases.REHEARSAL
    elif device.type == "cuda":
        suite = kernel_cases.GPU
    else:
        suite = kernel_cases.CPU
    timings = Timings(device, json_path)
    benchmark = _KernelBenchmark(suite, timings)
    for name, section in track(list(benchmark.sections()), "Timing"):
        with timings.recording_failure(name):
            section()
    print_tables([Table(timings.provenance.machine, _HEADINGS, benchmark.rows, benchmark.caption)])
    for failure in timings.failures:
        print_line(f"FAILED {failure['name']}: {failure['error']}")
    return not timings.failures
