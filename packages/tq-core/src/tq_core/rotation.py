"""Seeded random rotations.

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
    """float64 `[dim, dim]`, on the CPU."""
    return torch.from_numpy(np.random.RandomState(seed).standard_normal((dim, dim)))


def random_rotation(dim: int, seed: int) -> torch.Tensor:
    """A uniformly distributed orthogonal float32 matrix, `[dim, dim]`, on the CPU."""
    q, r = torch.linalg.qr(random_gaussian(dim, seed))
    return (q * r.diagonal().sign()).float()


class Constant:
    """A tensor that is copied to each device once."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copies = {tensor.device: tensor}

    def beside(self, other: torch.Tensor) -> torch.Tensor:
        if other.device not in self._copies:
            self._copies[other.device] = next(iter(self._copies.values())).to(other.device)
        return self._copies[other.device]


class Rotation(Protocol):
    """Acts on the last axis of float32 tensors."""

    def apply(self, x: torch.Tensor) -> torch.Tensor: ...

    def undo(self, x: torch.Tensor) -> torch.Tensor: ...


class DenseRotation:
    """The paper's: the Q of a Gaussian matrix's QR decomposition."""

    def __init__(self, dim: int, seed: int) -> None:
        self._matrix = Constant(random_rotation(dim, seed))

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        return x @ self._matrix.beside(x)

    def undo(self, x: torch.Tensor) -> torch.Tensor:
        return x @ self._matrix.beside(x).T


class FourierRotation:
    """Random signs, then a random phase at each frequency (Romberg's random convolution, 2009).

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
        self._signs, self._phases = (
            Constant(torch.from_numpy(signs)),
            Constant(torch.from_numpy(phases)),
        )

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        return _convolve(x * self._signs.beside(x), self._phases.beside(x))

    def undo(self, x: torch.Tensor) -> torch.Tensor:
        return _convolve(x, self._phases.beside(x).conj()) * self._signs.beside(x)


def _convolve(x: torch.Tensor, spectrum: torch.Tensor) -> torch.Tensor:
    return torch.fft.irfft(torch.fft.rfft(x).mul_(spectrum), x.shape[-1]) if x.numel() else x


ROTATIONS: dict[str, Callable[[int, int], Rotation]] = {
    "qr": DenseRotation,
    "fast": FourierRotation,
}
