"""Runs vLLM's CUDA platform, GPU worker and graph managers on a machine with no GPU.

Call `install()` before anything imports vLLM, and then use `vllm.LLM` as usual. vLLM takes the
machine for a small H100, but tensors live in host memory and all work is done at once, in order.
TurboQuant's kernels run as compiled sm_90 code on the PTX emulator.

Each module stands in for one thing that is missing, and says why for every name that it replaces:

- `driver`: the CUDA driver library and its virtual memory.
- `runtime`: PyTorch's device queries, streams and memory statistics.
- `graphs`: CUDA graphs.
- `triton_kernels`: Triton launches.
- `cuda_kernels`: the CUDA kernels in vLLM's wheel.
- `platform` and `startup`: the places where vLLM names a CUDA device or tunes for one.
- `loopback`: refuses all network access beyond this machine.

`rehearse` runs a real model in the harness, and `pages` serves negative controls.
"""

import atexit
import functools
import importlib
import os
import shutil
import sys
import tempfile

_ENVIRONMENT = {
    # vLLM accepts a missing Triton driver only when it is told that no device is visible.
    "CUDA_VISIBLE_DEVICES": "",
    # The replacements exist in this process only, so the engine must run in it.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # FlashInfer's sampler is CUDA code that is compiled at first use.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # Pieces of a model that were only traced cannot be saved.
    "VLLM_DISABLE_COMPILE_CACHE": "1",
}

_CACHE_VARIABLES = "VLLM_CACHE_ROOT", "FLASHINFER_WORKSPACE_BASE", "TQ_CACHE_DIR"
"""These point to a temporary folder, so that a later run on a GPU finds nothing from this one."""

_MODULES = "loopback", "driver", "runtime", "graphs", "triton_kernels", "cuda_kernels", "startup"
"""In the order of installation. Importing one may need those before it to be installed."""


@functools.cache
def install() -> None:
    """Put the stand-ins in place for the rest of this process's life."""
    if "vllm" in sys.modules:
        raise RuntimeError("call cuda_path.install() before vLLM is imported")
    for name in "TQ_VLLM_CPU", "TRITON_INTERPRET":
        if os.environ.get(name) == "1":
            raise RuntimeError(f"{name}=1 bypasses the CUDA path; unset it")
    folder = tempfile.mkdtemp(prefix="cuda-path-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ.update(_ENVIRONMENT | dict.fromkeys(_CACHE_VARIABLES, folder))
    for name in _MODULES:
        importlib.import_module(f"cuda_path.{name}").install()
