"""Queries the visible GPUs through NVML, which does not initialize CUDA in this process."""

import os
from collections.abc import Callable
from typing import Any

import pynvml


def gpu_names() -> list[str]:
    return _query_visible(pynvml.nvmlDeviceGetName)


def gpu_memory_used() -> int:
    """Returns the bytes that all processes together use on the visible GPUs."""
    return sum(memory.used for memory in _query_visible(pynvml.nvmlDeviceGetMemoryInfo))


def _query_visible[T](query: Callable[[Any], T]) -> list[T]:
    """Applies `query` to each visible GPU's handle. Returns nothing if NVML has no answer."""
    try:
        pynvml.nvmlInit()
        try:
            return [query(handle) for handle in _visible_handles()]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []


def _visible_handles() -> list[Any]:
    # NVML ignores this variable, whose entries are indices or UUIDs.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    handles = []
    for device in visible.replace(",", " ").split():
        if device.isdigit():
            handles.append(pynvml.nvmlDeviceGetHandleByIndex(int(device)))
        else:
            handles.append(pynvml.nvmlDeviceGetHandleByUUID(device))
    return handles
