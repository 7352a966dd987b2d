"""Child processes that cannot outlive or hang the benchmark, and the memory that they take."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from tq_eval.provenance import query_gpus

_POLL_SECONDS = 0.5
_EXIT_SECONDS = 10


class Failure(Exception):
    status = "failed"


class Stall(Failure):
    status = "stalled"


class Child:
    def __init__(self, name: str, process: subprocess.Popen[bytes], log: Path) -> None:
        self.name, self.process, self.log = name, process, log

    def output(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace")

    def failure(self) -> Failure:
        """The first exception in the log: later ones only say that the engine has died."""
        plain = re.sub(r"\x1b\[[\d;]*m", "", self.output())
        plain = re.sub(r"(?m)^.*\b(DEBUG|INFO|WARNING) .*\n", "", plain)
        named = re.search(r"\b(?:\w*(?:Error|Exception)|error): .+(?:\n +Value error, .+)?", plain)
        cause = " ".join(named[0].split())[:400] if named else f"exit {self.process.poll()}"
        return Failure(f"{self.name}: {cause} (see {self.log.name})")

    def wait_for(self, condition: Callable[[], bool], what: str, seconds: float) -> None:
        """Raises if this process ends, or the time runs out, before the condition holds."""
        deadline = time.monotonic() + seconds
        while not condition():
            if self.process.poll() is not None:
                raise self.failure()
            if time.monotonic() > deadline:
                raise Stall(f"{what} took more than {seconds} s (see {self.log.name})")
            time.sleep(_POLL_SECONDS)

    def host_bytes(self) -> int:
        """Resident memory of the whole tree. Pages that its processes share count in each."""
        total = 0
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self.process.pid)
            for member in root, *root.children(recursive=True):
                total += member.memory_info().rss
        return total


@contextlib.contextmanager
def child(name: str, command: list[str], log: Path) -> Iterator[Child]:
    """Runs in its own process group, all of which is ended on the way out."""
    with log.open("wb") as file:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
        )
    try:
        yield Child(name, process, log)
    finally:
        try:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def gpu_bytes() -> int:
    """In use on the visible GPUs, by any process."""
    return sum(int(line) << 20 for line in query_gpus("memory.used") if line.isdigit())
