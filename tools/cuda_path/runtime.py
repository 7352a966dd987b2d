"""Stand-ins for PyTorch's CUDA runtime: device queries, streams and memory statistics."""

import importlib
from dataclasses import dataclass

import torch
import triton.language as tl

from cuda_path.driver import virtual_memory
from cuda_path.patching import do_nothing, replace


@dataclass
class DeviceProperties:
    """An H100 with little memory.

    vLLM keeps 1 GiB free and gives the rest to the KV cache. With much less, it would skip the
    warm-up steps that need cache blocks.
    """

    name: str = "NVIDIA H100 80GB HBM3"
    major: int = 9
    minor: int = 0
    multi_processor_count: int = 132
    shared_memory_per_block_optin: int = 227 << 10
    is_integrated: bool = False
    total_memory: int = 1280 << 20


properties = DeviceProperties()


def _free_and_total_bytes(device: object = None) -> tuple[int, int]:
    """Only the KV cache is counted. Weights, activations and graphs appear to take no memory."""
    return properties.total_memory - virtual_memory.mapped_bytes, properties.total_memory


def _replace_device() -> None:
    # PyTorch derives the device's name and compute capability from its properties.
    replace(torch.cuda, get_device_properties=lambda device=None: properties)
    replace(
        torch.accelerator,
        device_count=lambda: 1,
        current_device_index=lambda: 0,
        set_device_index=do_nothing,
    )


def _replace_streams() -> None:
    """Use the streams, events and pinned buffers that vLLM has for its own CPU backend."""
    debug_barrier = tl.debug_barrier
    importlib.import_module("vllm.v1.worker.cpu.shm")
    from vllm.utils import torch_utils

    # That module also removes this barrier, which compiled kernels need.
    replace(tl, debug_barrier=debug_barrier)
    # On CUDA, vLLM tracks the current stream by wrapping `set_stream`. The import undid that.
    replace(torch_utils, prev_set_stream=do_nothing)
    replace(torch.cuda, set_stream=torch_utils._patched_set_stream)
    # The CPU backend never asks for these.
    stream: type = torch.cuda.Stream
    for name, value in {"cuda_stream": 0, "priority_range": staticmethod(lambda: (0, -1))}.items():
        setattr(stream, name, value)


def _replace_allocator() -> None:
    """PyTorch keeps no statistics for host memory, and cannot limit it."""
    replace(
        torch.accelerator,
        get_memory_info=_free_and_total_bytes,
        memory_stats=lambda device=None: {},
        memory_allocated=lambda device=None: 0,
        memory_reserved=lambda device=None: 0,
        reset_peak_memory_stats=do_nothing,
        empty_host_cache=do_nothing,
    )
    replace(torch.cuda, set_per_process_memory_fraction=do_nothing)


def install() -> None:
    _replace_device()
    from vllm.platforms import builtin_platform_plugins

    # vLLM would ask the NVIDIA management library whether there is a GPU.
    builtin_platform_plugins["cuda"] = lambda: "cuda_path.platform.HostCudaPlatform"
    _replace_streams()
    _replace_allocator()
