"""A kernel launch as a value, so that it can be run, recorded or compiled for an absent GPU."""

from typing import Any, NamedTuple

import torch


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    indirect: tuple[torch.Tensor, ...] = ()
    """Tensors that the kernel reaches through addresses in memory. This keeps them alive."""


def cdiv(a: int, b: int) -> int:
    """As Triton's, which takes a microsecond more for each call on the host."""
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def run(launches: list[Launch], device: torch.device) -> None:
    with torch.cuda.device(device if device.type == "cuda" else -1):
        for kernel, grid, arguments, options, _ in launches:
            kernel[grid](*arguments, **options)
