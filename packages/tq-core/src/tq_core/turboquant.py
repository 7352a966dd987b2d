"""Implements the paper's two algorithms. Neither needs calibration data."""

import math
from typing import Any

import torch
from torch.nn.functional import embedding

from tq_core.codebook import lloyd_max, nearest
from tq_core.packing import pack, packed_bytes, unpack
from tq_core.quantizer import Quantizer, check_integer
from tq_core.rotation import MAX_SEED, ROTATIONS, DeviceCopies, random_gaussian

MAX_DIM = 1 << 20
MAX_DENSE_DIM = 1 << 14
_FAST_ABOVE_DIM = 512


def scale_dtype(bits: int) -> torch.dtype:
    """Returns bfloat16 up to six bits, and float32 above, where bfloat16's rounding would show."""
    return torch.bfloat16 if bits <= 6 else torch.float32


def norms(x: torch.Tensor) -> torch.Tensor:
    """Returns the rows' norms `[n, 1]`. Dividing by the largest entry first avoids overflow."""
    abs_max = x.abs().amax(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
    return (x / abs_max).norm(dim=-1, keepdim=True) * abs_max


class _LevelLookup:
    """Converts packed indices to their codebook values."""

    def __init__(self, values: torch.Tensor, bits: int, dim: int) -> None:
        self._bits, self._dim = bits, dim
        self.values = DeviceCopies(values)
        if 8 % bits == 0:
            every_byte = torch.arange(256, dtype=torch.uint8, device="cpu")[:, None]
            self._by_byte = DeviceCopies(values[unpack(every_byte, bits, 8 // bits).int()])

    def __call__(self, packed: torch.Tensor) -> torch.Tensor:
        if 8 % self._bits == 0:
            return embedding(packed.int(), self._by_byte.on_device_of(packed)).flatten(1)[
                :, : self._dim
            ]
        indices = unpack(packed, self._bits, self._dim).int()
        return (
            self.values.on_device_of(packed).index_select(0, indices.flatten()).view(indices.shape)
        )


class TurboQuantMSE(Quantizer):
    """Implements Algorithm 1: rotate at random, then round each entry to a Lloyd-Max centroid.

    By default the scale is the vector's norm, which gives the paper's mean squared error but
    shrinks inner products. With `unbiased=True` it is `dot(x, x) / dot(x, x_hat)`, as in EDEN
    (Vargaftik et al., 2022) and RaBitQ (Gao and Long, 2024), and inner products are unbiased.

    `rotation` is "qr", the paper's, or "fast". The default is "fast" above 512 dimensions.
    """

    def __init__(
        self,
        dim: int,
        bits: int,
        seed: int = 0,
        *,
        unbiased: bool = False,
        rotation: str | None = None,
    ) -> None:
        dim, self.bits = check_integer("dim", dim, 2, MAX_DIM), check_integer("bits", bits, 1, 8)
        seed, rotation = check_integer("seed", seed, 0, MAX_SEED), _rotation_name(rotation, dim)
        self._unbiased = bool(unbiased)
        super().__init__(dim, bits=self.bits, seed=seed, unbiased=self._unbiased, rotation=rotation)
        self._levels = _LevelLookup(lloyd_max(self.bits, dim) / math.sqrt(dim), self.bits, dim)
        self._rotation = ROTATIONS[rotation](dim, seed)

    @staticmethod
    def code_sizes(settings: dict[str, Any]) -> tuple[int, int]:
        return packed_bytes(settings["dim"], settings["bits"]), 1

    def encode(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scales = norms(x)
        unit = self.map(x / torch.where(scales > 0, scales, 1))
        packed = pack(nearest(unit, self._levels.values.on_device_of(x)), self.bits)
        if self._unbiased:
            agreement = (unit * self._levels(packed)).sum(-1, keepdim=True)
            scales = torch.where(scales > 0, scales / agreement, 0)
        return packed, scales.to(scale_dtype(self.bits))

    def expand(self, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return self._levels(packed).mul_(scales.float())

    def map(self, x: torch.Tensor) -> torch.Tensor:
        return self._rotation.apply(x)

    def unmap(self, mapped: torch.Tensor) -> torch.Tensor:
        return self._rotation.undo(mapped)


class TurboQuantProd(Quantizer):
    """Implements Algorithm 2: Algorithm 1 at `bits - 1`, then the signs of the residual's sketch.

    That last step is QJL (Zandieh et al., 2024), and makes inner products unbiased.
    `TurboQuantMSE(unbiased=True)` does so too, with a third of the variance or less.
    """

    def __init__(self, dim: int, bits: int, seed: int = 0, *, rotation: str | None = None) -> None:
        dim = check_integer("dim", dim, 2, MAX_DENSE_DIM)
        self.bits = check_integer("bits", bits, 1, 8)
        seed, rotation = check_integer("seed", seed, 0, MAX_SEED), _rotation_name(rotation, dim)
        super().__init__(dim, bits=self.bits, seed=seed, rotation=rotation)
        self._coarse = TurboQuantMSE(dim, bits - 1, seed, rotation=rotation) if bits > 1 else None
        self._sketch = DeviceCopies(random_sketch(dim, seed))
        signs = torch.tensor([-1, 1], dtype=torch.float32, device="cpu")
        self._signs = _LevelLookup(signs * qjl_gain(dim), 1, dim)

    @staticmethod
    def code_sizes(settings: dict[str, Any]) -> tuple[int, int]:
        dim, bits = settings["dim"], settings["bits"]
        num_scales = 2 if bits > 1 else 1
        return packed_bytes(dim, bits - 1) + packed_bytes(dim, 1), num_scales

    def encode(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        packed, scales = [], []
        if self._coarse:
            coarse = self._coarse.encode(x)
            x = x - self._coarse.unmap(self._coarse.expand(*coarse))
            packed, scales = [coarse[0]], [coarse[1]]
        packed.append(pack(x @ self._sketch.on_device_of(x) >= 0, 1))
        scales.append(norms(x).to(scale_dtype(self.bits - 1)))
        return torch.cat(packed, 1), torch.cat(scales, 1)

    def expand(self, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        split = packed_bytes(self.dim, self.bits - 1)
        signs = self._signs(packed[:, split:]).mul_(scales[:, -1:].float())
        if not self._coarse:
            return signs
        return torch.cat([self._coarse.expand(packed[:, :split], scales[:, :1]), signs], 1)

    def map(self, x: torch.Tensor) -> torch.Tensor:
        sketched = x @ self._sketch.on_device_of(x)
        return torch.cat([self._coarse.map(x), sketched], 1) if self._coarse else sketched

    def unmap(self, mapped: torch.Tensor) -> torch.Tensor:
        residual = mapped[:, -self.dim :] @ self._sketch.on_device_of(mapped).T
        return residual + self._coarse.unmap(mapped[:, : self.dim]) if self._coarse else residual


def random_sketch(dim: int, seed: int) -> torch.Tensor:
    """Returns QJL's Gaussian matrix, which is independent of the rotation with the same seed."""
    return random_gaussian(dim, [seed, 1]).float()


def qjl_gain(dim: int) -> float:
    """Returns the factor that makes QJL's estimate of an inner product unbiased."""
    return math.sqrt(math.pi / 2) / dim


def _rotation_name(name: str | None, dim: int) -> str:
    if name is None:
        return "fast" if dim > _FAST_ABOVE_DIM else "qr"
    if name not in ROTATIONS:
        raise ValueError(f"rotation must be one of {', '.join(ROTATIONS)}, not {name!r}")
    if name == "qr" and dim > MAX_DENSE_DIM:
        raise ValueError(f'rotation="qr" goes up to {MAX_DENSE_DIM} dimensions; use "fast"')
    return name
