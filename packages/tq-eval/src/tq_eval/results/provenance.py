"""The command and the hardware behind a result."""

import os
import platform
import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from tq_eval.results import Run


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()


def this_run(engine: str) -> Run:
    if torch.cuda.device_count():
        # Asking CUDA for the name would start it here, where a server's process should own it.
        hardware = ", ".join(query_gpus("name")) or "GPU"
    else:
        instructions, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        hardware = f"{_processor()} ({instructions}), {threads} of {os.cpu_count()} threads"
    versions = (f"{package} {version(package)}" for package in ("torch", engine))
    return Run(command=shlex.join(["tq", *sys.argv[1:]]), machine=", ".join([hardware, *versions]))


def query_gpus(field: str) -> list[str]:
    """One line from `nvidia-smi` for each visible GPU; none if there is no answer."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        command.append(f"--id={visible}")
    try:
        return subprocess.check_output(command, text=True, timeout=10).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
