"""Times candidates side by side, and saves each result as soon as it is known."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from tq_eval.results.export import write_figures
from tq_eval.results.provenance import current_provenance

Call = Callable[[], object]
Calls = Sequence[Call]
"""These do the same work on separate copies of its data, which overflow the last-level cache."""
Candidates = dict[str, Callable[[], Calls]]
"""Maps each name to a function that allocates the candidate's data and returns its calls."""

_MIN_ROUNDS = 2
_MAX_ROUNDS = 15
_BUDGET_SECONDS = 1.25
"""After `_MIN_ROUNDS`, a candidate that has taken this long in total is not run again."""


def _timer(calls: Calls, device: torch.device, cuda_graph: bool) -> Callable[[], float]:
    """Warms the calls up, and returns a function that measures their mean time in seconds."""

    def run() -> None:
        for call in calls:
            call()

    run()
    if device.type == "cuda" and cuda_graph:
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            run()
        repeat = captured.replay
    else:
        repeat = run

    def on_gpu() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        repeat()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(calls)

    def on_cpu() -> float:
        started = time.perf_counter()
        repeat()
        return (time.perf_counter() - started) / len(calls)

    return on_gpu if device.type == "cuda" else on_cpu


class Timings:
    """Collects timings and failures, and rewrites the JSON file, if any, after each one."""

    def __init__(self, device: torch.device, path: Path | None) -> None:
        self.device, self._path = device, path
        self.rows: list[dict[str, Any]] = []
        self.failures: list[dict[str, str]] = []
        self.provenance = current_provenance("triton" if device.type == "cuda" else "numba")
        self._write()

    @contextlib.contextmanager
    def recording_failure(self, name: str) -> Iterator[None]:
        """Records a failure, and lets the run go on."""
        try:
            yield
        except Exception as error:
            self.failures.append({"name": name, "error": f"{type(error).__name__}: {error}"})
            self._write()

    def measure(
        self, case: str, candidates: Candidates, cuda_graph: bool = True
    ) -> dict[str, float]:
        """Returns the median seconds per call of each candidate that did not fail.

        The candidates take turns, so that changes in load affect them all alike.
        """
        timers = {}
        for name, build in candidates.items():
            with self.recording_failure(f"{case}: {name}"):
                timers[name] = _timer(build(), self.device, cuda_graph)
        samples: dict[str, list[float]] = {name: [] for name in timers}
        spent = dict.fromkeys(timers, 0.0)
        for _ in range(_MAX_ROUNDS):
            for name, timer in timers.items():
                if len(samples[name]) < _MIN_ROUNDS or spent[name] < _BUDGET_SECONDS:
                    started = time.perf_counter()
                    samples[name].append(timer())
                    spent[name] += time.perf_counter() - started
        medians = {name: statistics.median(seconds) for name, seconds in samples.items()}
        for name, seconds in samples.items():
            spread = {"low": min(seconds), "high": max(seconds)}
            self.rows.append({"case": case, "name": name, "seconds": medians[name], **spread})
        self._write()
        return medians

    def _write(self) -> None:
        if self._path:
            figures = {"results": self.rows, "failures": self.failures}
            write_figures(self._path, "bench kernels", figures, self.provenance)
