"""Represents a kernel launch as a value, and runs launches on a device."""

from typing import Any, NamedTuple

import torch

Grid = tuple[int, int, int]


class KernelLaunch(NamedTuple):
    """Holds a Triton kernel with its grid, its positional arguments and its keyword options."""

    kernel: Any
    grid: Grid
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    indirect: tuple[torch.Tensor, ...] = ()
    """The kernel reaches these tensors through addresses in memory, so this keeps them alive."""


def cdiv(a: int, b: int) -> int:
    """Divides and rounds up. Triton's version costs the host a microsecond more per call."""
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def run(launches: list[KernelLaunch], device: torch.device) -> None:
    """Enqueues the launches on `device`'s current stream."""
    with torch.cuda.device(device):
        for launch in launches:
            launch.kernel[launch.grid](*launch.arguments, **launch.options)
