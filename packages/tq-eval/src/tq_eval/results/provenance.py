"""Records the command, the hardware and the code behind a result.

`tq bench kernels` runs on machines with few packages, so importing this needs only PyTorch.
"""

import contextlib
import os
import platform
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

import torch

_PACKAGES = (
    "tq-core",
    "tq-kernels",
    "tq-cache",
    "tq-vllm",
    "tq-eval",
    "torch",
    "triton",
    "numba",
    "transformers",
    "vllm",
)


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Describes one run of a command. Result files may lack `commit` and `versions`."""

    kind: Literal["run"] = "run"
    command: str
    machine: str
    commit: str | None = None
    """This ends in `-dirty` if tracked files were edited, and is `None` outside a git checkout."""
    versions: dict[str, str] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "kind"}


def current_provenance(engine: str | None = None) -> Provenance:
    """Describes this process. `engine` names the package that runs the model or the kernels."""
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(PackageNotFoundError):
            versions[package] = version(package)
    software = [f"{name} {versions[name]}" for name in ("torch", engine) if name in versions]
    return Provenance(
        command=shlex.join(["tq", *sys.argv[1:]]),
        machine=", ".join([_hardware(engine), *software]),
        commit=git_commit(Path(__file__)),
        versions=versions,
    )


def git_commit(source: Path) -> str | None:
    """Returns the commit of the checkout that tracks the file `source`, if there is one."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(
            ["git", *arguments], cwd=source.parent, text=True, stderr=subprocess.DEVNULL, timeout=10
        ).strip()

    try:
        # An installed copy may lie in a virtual environment inside an unrelated repository.
        git("ls-files", "--error-unmatch", source.name)
        return git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")
    except (OSError, subprocess.SubprocessError):
        return None


def _hardware(engine: str | None) -> str:
    num_gpus = torch.cuda.device_count()
    if not num_gpus:
        instructions = torch.backends.cpu.get_cpu_capability()
        threads = f"{torch.get_num_threads()} of {os.cpu_count()} threads"
        return f"{_processor()} ({instructions}), {threads}"
    if engine == "vllm":
        # PyTorch would initialize CUDA here to get the names, and vLLM's workers must be first.
        from tq_eval.results.gpus import gpu_names

        return ", ".join(gpu_names()) or "GPU"
    return ", ".join(torch.cuda.get_device_name(index) for index in range(num_gpus))


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and (match := re.search(r"model name\s*: (.+)", cpuinfo.read_text())):
        return match[1]
    return platform.machine()
