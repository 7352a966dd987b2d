"""Generates seeded random rotations.

Seeds go to NumPy's `RandomState`, whose stream is guaranteed across releases, as neither
`Generator`'s nor PyTorch's is. Stored codes depend on that.
"""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch

MAX_SEED = 2**32 - 1


def random_gaussian(dim: int, seed: int | list[int]) -> torch.Tensor:
    """Returns a standard normal float64 matrix `[dim, dim]` on the CPU."""
    return torch.from_numpy(np.random.RandomState(seed).standard_normal((dim, dim)))


def random_rotation(dim: int, seed: int) -> torch.Tensor:
    """Returns a uniformly distributed orthogonal float32 matrix `[dim, dim]` on the CPU."""
    q, r = torch.linalg.qr(random_gaussian(dim, seed))
    return (q * r.diagonal().sign()).float()


class DeviceCopies:
    """Holds a constant tensor, and copies it to each device at most once."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copies = {tensor.device: tensor}

    def on_device_of(self, other: torch.Tensor) -> torch.Tensor:
        if other.device not in self._copies:
            self._copies[other.device] = next(iter(self._copies.values())).to(other.device)
        return self._copies[other.device]


class Rotation(Protocol):
    """Rotates the last axis of float32 tensors."""

    def apply(self, x: torch.Tensor) -> torch.Tensor: ...

    def undo(self, x: torch.Tensor) -> torch.Tensor: ...


class DenseRotation:
    """Multiplies by the Q of a Gaussian matrix's QR decomposition, as the paper does."""

    def __init__(self, dim: int, seed: int) -> None:
        self._matrix = DeviceCopies(random_rotation(dim, seed))

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        return x @ self._matrix.on_device_of(x)

    def undo(self, x: torch.Tensor) -> torch.Tensor:
        return x @ self._matrix.on_device_of(x).T


class FourierRotation:
    """Applies random signs, then a random phase per frequency (Romberg's random convolution, 2009).

    It takes `O(dim log dim)` time and, unlike a Hadamard transform, needs no padding at any size.
    """

    def __init__(self, dim: int, seed: int) -> None:
        random = np.random.RandomState(seed)
        signs = np.where(random.random_sample(dim) < 0.5, -1, 1).astype(np.float32)
        phases = np.exp(2j * math.pi * random.random_sample(dim // 2 + 1)).astype(np.complex64)
        # A real signal's constant and alternating components can only be real.
        phases[0] = 1
        if dim % 2 == 0:
            phases[-1] = 1
        self._signs = DeviceCopies(torch.from_numpy(signs))
        self._phases = DeviceCopies(torch.from_numpy(phases))

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        return _convolve(x * self._signs.on_device_of(x), self._phases.on_device_of(x))

    def undo(self, x: torch.Tensor) -> torch.Tensor:
        return _convolve(x, self._phases.on_device_of(x).conj()) * self._signs.on_device_of(x)


def _convolve(x: torch.Tensor, spectrum: torch.Tensor) -> torch.Tensor:
    return torch.fft.irfft(torch.fft.rfft(x).mul_(spectrum), x.shape[-1]) if x.numel() else x


ROTATIONS: dict[str, Callable[[int, int], Rotation]] = {
    "qr": DenseRotation,
    "fast": FourierRotation,
}
