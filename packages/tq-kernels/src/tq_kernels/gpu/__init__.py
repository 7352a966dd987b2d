"""Provides Triton kernels for NVIDIA GPUs from sm_80 on. They never synchronise with the host."""

import torch

from tq_kernels.gpu.device import inspect_device
from tq_kernels.gpu.launcher import Launcher

__all__ = ["inspect_device", "start_pass"]


def start_pass(device: torch.device) -> Launcher:
    """Returns the launcher that the layers of one forward pass share."""
    return Launcher(device, inspect_device(device))
