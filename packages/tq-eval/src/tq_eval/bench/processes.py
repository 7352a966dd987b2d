"""Runs child processes so that they can neither outlive nor hang the benchmark."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

_POLL_SECONDS = 0.5
_EXIT_SECONDS = 10


class ProcessFailure(Exception):
    status = "failed"


class ProcessStalled(ProcessFailure):
    status = "stalled"


class ChildProcess:
    def __init__(self, name: str, process: subprocess.Popen[bytes], log: Path) -> None:
        self.name, self.process, self.log = name, process, log

    def failure(self) -> ProcessFailure:
        """Reports the first exception in the log. Later ones only say that the engine has died."""
        output = self.log.read_text(encoding="utf-8", errors="replace")
        plain = re.sub(r"\x1b\[[\d;]*m", "", output)
        plain = re.sub(r"(?m)^.*\b(DEBUG|INFO|WARNING) .*\n", "", plain)
        named = re.search(r"\b(?:\w*(?:Error|Exception)|error): .+(?:\n +Value error, .+)?", plain)
        cause = " ".join(named[0].split())[:400] if named else f"exit {self.process.poll()}"
        return ProcessFailure(f"{self.name}: {cause} (see {self.log.name})")

    def wait_for(self, condition: Callable[[], bool], what: str, seconds: float) -> None:
        """Raises if this process ends, or the time runs out, before the condition holds."""
        deadline = time.monotonic() + seconds
        while not condition():
            if self.process.poll() is not None:
                raise self.failure()
            if time.monotonic() > deadline:
                raise ProcessStalled(f"{what} took more than {seconds} s (see {self.log.name})")
            time.sleep(_POLL_SECONDS)

    def host_bytes(self) -> int:
        """Returns the resident memory of the process tree. Shared pages count once per process."""
        total = 0
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self.process.pid)
            for member in [root, *root.children(recursive=True)]:
                total += member.memory_info().rss
        return total


@contextlib.contextmanager
def run_child(name: str, command: list[str], log: Path) -> Iterator[ChildProcess]:
    """Runs a command in a new process group, and ends the whole group on exit."""
    with log.open("wb") as file:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
        )
    try:
        yield ChildProcess(name, process, log)
    finally:
        try:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
