"""vLLM's entry points into the plugin. vLLM calls them in every process, so they stay light."""

import logging
import os
from importlib.metadata import version

VLLM_VERSION = "0.36.0"


def register() -> None:
    """Adds the presets to `--kv-cache-dtype`. Beside an untested vLLM, it only warns."""
    if (installed := version("vllm").partition("+")[0]) != VLLM_VERSION:
        logging.getLogger("vllm.turboquant").warning(
            "TurboQuant is tested with vLLM %s, and this is %s, so --kv-cache-dtype will not "
            "accept tq4 or the other presets. Install vllm==%s to use them.",
            *(VLLM_VERSION, installed, VLLM_VERSION),
        )
        return
    from tq_vllm import plugin

    plugin.install()


def cpu_platform() -> str | None:
    """With TQ_VLLM_CPU=1, returns the platform that runs vLLM's CUDA wheel with no GPU."""
    if os.environ.get("TQ_VLLM_CPU") != "1":
        return None
    # vLLM's model runner is written in Triton, and vLLM accepts a missing Triton driver only
    # when it is told that no device is visible.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    return "tq_vllm.cpu.platform.InterpretedCpuPlatform"
