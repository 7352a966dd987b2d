"""Time rivals side by side, and keep the results safe as they come."""

import contextlib
import json
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

Calls = Sequence[Callable[[], object]]
"""The same work on separate copies of its data, together too large for the last-level cache."""

_ROUNDS = 15
_SLOW_SECONDS = 0.25


def _timer(calls: Calls, device: torch.device, graph: bool) -> Callable[[], float]:
    def run() -> None:
        for call in calls:
            call()

    run()
    if device.type == "cuda" and graph:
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


class Log:
    """Results and failures. With a path, the JSON file is rewritten after each one."""

    def __init__(self, device: torch.device, path: Path | None) -> None:
        self.device, self._path = device, path
        self.rows: list[dict[str, Any]] = []
        self.failures: list[dict[str, str]] = []
        self.machine = {
            "device": torch.cuda.get_device_name() if device.type == "cuda" else platform.machine(),
            "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
            **{package: version(package) for package in ("torch", "triton", "numba")},
        }
        self._write()

    @contextlib.contextmanager
    def isolated(self, name: str) -> Iterator[None]:
        """Records a failure, and lets the run go on."""
        try:
            yield
        except Exception as error:
            self.failures.append({"name": name, "error": f"{type(error).__name__}: {error}"})
            self._write()

    def race(
        self, case: str, entrants: Mapping[str, Callable[[], Calls]], graph: bool = True
    ) -> dict[str, float]:
        """Median seconds per call. Entrants take turns, so that they meet the same conditions."""
        timers = {}
        for name, build in entrants.items():
            with self.isolated(f"{case}: {name}"):
                timers[name] = _timer(build(), self.device, graph)
        samples: dict[str, list[float]] = {name: [] for name in timers}
        spent = dict.fromkeys(timers, 0.0)
        for _ in range(_ROUNDS):
            for name, timer in timers.items():
                if len(samples[name]) < 2 or spent[name] < _SLOW_SECONDS * _ROUNDS / 3:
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
            contents = {"machine": self.machine, "results": self.rows, "failures": self.failures}
            self._path.write_text(json.dumps(contents, indent=1), encoding="utf-8")
