"""Implements min/max group quantization, the usual baseline, which needs no rotation."""

from typing import Any

import torch

from tq_core.packing import pack, packed_bytes, unpack
from tq_core.quantizer import Quantizer, check_integer
from tq_core.turboquant import MAX_DIM, scale_dtype


class GroupQuantizer(Quantizer):
    """Rounds each `group_size` channels to a uniform grid from their minimum to their maximum.

    The last group is shorter if `group_size` does not divide `dim`.
    """

    def __init__(self, dim: int, bits: int, group_size: int = 32) -> None:
        dim, self.bits = check_integer("dim", dim, 2, MAX_DIM), check_integer("bits", bits, 1, 8)
        self.group_size = min(dim, check_integer("group_size", group_size, 1, MAX_DIM))
        super().__init__(dim, bits=self.bits, group_size=self.group_size)

    @staticmethod
    def code_sizes(settings: dict[str, Any]) -> tuple[int, int]:
        dim = settings["dim"]
        group_size = check_integer("group_size", settings["group_size"], 1, MAX_DIM)
        return packed_bytes(dim, settings["bits"]), 2 * -(-dim // group_size)

    def encode(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        codes, scales = self.round(x)
        return pack(codes, self.bits), scales

    def expand(self, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return self.restore(unpack(packed, self.bits, self.dim), scales)

    def map(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def unmap(self, mapped: torch.Tensor) -> torch.Tensor:
        return mapped

    def round(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns unpacked uint8 codes, and scales: all groups' minima, then all their steps."""
        max_code, dtype = 2**self.bits - 1, scale_dtype(self.bits)
        padding = x[..., -1:].expand(*x.shape[:-1], -self.dim % self.group_size)
        low, high = torch.cat([x, padding], -1).unflatten(-1, (-1, self.group_size)).aminmax(dim=-1)
        # The minimum is rounded down, so that the stored grid still covers the group.
        stored = low.to(dtype)
        stored = torch.where(stored > low, stored.nextafter(stored.new_tensor(-torch.inf)), stored)
        scales = torch.cat([stored, ((high - stored) / max_code).to(dtype)], -1)
        start, step = self._per_channel(scales)
        codes = ((x - start) / torch.where(step > 0, step, 1)).round().clamp(0, max_code)
        return codes.to(torch.uint8), scales

    def restore(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Reconstructs vectors from the result of `round`."""
        start, step = self._per_channel(scales)
        return start + codes * step

    def _per_channel(self, scales: torch.Tensor) -> list[torch.Tensor]:
        halves = scales.float().chunk(2, -1)
        return [half.repeat_interleave(self.group_size, -1)[..., : self.dim] for half in halves]
