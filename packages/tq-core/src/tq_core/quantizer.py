"""The paper's Algorithm 1, which needs no data to set up."""

import math
from dataclasses import dataclass

import torch

from tq_core.codebook import lloyd_max, nearest
from tq_core.packing import pack, unpack
from tq_core.rotation import random_rotation


@dataclass(frozen=True, eq=False)
class Codes:
    """Quantized vectors: uint8 `packed[..., bytes]` and one bfloat16 of `scales[...]` for each."""

    packed: torch.Tensor
    scales: torch.Tensor
    quantizer: str

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.scales.nbytes


class TurboQuantMSE:
    """Rotate each vector at random, then round every coordinate to a Lloyd-Max centroid.

    By default the scale is the vector's norm, which gives the paper's mean squared error but
    shrinks inner products. With `unbiased=True` it is `dot(x, x) / dot(x, x_hat)`, as in EDEN
    (Vargaftik et al., 2022) and RaBitQ (Gao and Long, 2024), and inner products are unbiased.
    """

    def __init__(self, dim: int, bits: int, seed: int = 0, *, unbiased: bool = False) -> None:
        self.dim, self.bits, self.seed, self.unbiased = dim, bits, seed, unbiased
        self._centroids = lloyd_max(bits, dim) / math.sqrt(dim)
        self._rotation = random_rotation(dim, seed)

    def __repr__(self) -> str:
        return (
            f"TurboQuantMSE(dim={self.dim}, bits={self.bits}, seed={self.seed}, "
            f"unbiased={self.unbiased})"
        )

    def quantize(self, x: torch.Tensor) -> Codes:
        """Quantize `[..., dim]` on its own device."""
        rotated = self._rotate(x)
        # Squares are summed in units of the largest entry, so that they stay in float32's range.
        peak = rotated.abs().amax(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
        scales = (rotated / peak).norm(dim=-1, keepdim=True) * peak
        unit = rotated / scales.clamp_min(peak)
        centroids = self._centroids.to(x.device)
        indices = nearest(unit, centroids)
        if self.unbiased:
            scales = torch.where(
                scales > 0, scales / (unit * centroids[indices]).sum(-1, keepdim=True), 0
            )
        return Codes(pack(indices, self.bits), scales.squeeze(-1).bfloat16(), repr(self))

    def dequantize(self, codes: Codes) -> torch.Tensor:
        """Estimates of the vectors, float32 `[..., dim]`."""
        return self._expand(codes) @ self._rotation.to(codes.packed.device).T

    def inner_product(self, queries: torch.Tensor, codes: Codes) -> torch.Tensor:
        """Of every query with every vector: the queries' leading shape, then the codes'."""
        return torch.inner(self._rotate(queries), self._expand(codes))

    def _rotate(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[-1:] != (self.dim,):
            raise ValueError(f"expected vectors of shape [..., {self.dim}], got {list(x.shape)}")
        x = x.float()
        if not x.isfinite().all():
            raise ValueError("the vectors hold NaN or infinity, or exceed float32's range")
        return x @ self._rotation.to(x.device)

    def _expand(self, codes: Codes) -> torch.Tensor:
        if codes.quantizer != repr(self):
            raise ValueError(f"these codes were made by {codes.quantizer}, not by {self}")
        indices = unpack(codes.packed, self.bits, self.dim).int()
        return self._centroids.to(indices.device)[indices] * codes.scales[..., None]
