"""Implements the paper's split into outlier and other channels, which allows fractional bits."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tq_core.quantizer import Quantizer, Vectors, as_tensor, check_integer
from tq_core.rotation import MAX_SEED, DeviceCopies
from tq_core.turboquant import MAX_DIM, TurboQuantMSE, TurboQuantProd

_VARIANTS = ("mse", "unbiased", "prod")


class OutlierSplit(Quantizer):
    """Quantizes the `outliers` channels with `ceil(bits)` bits, and the others with `floor(bits)`.

    `bits` is the true mean, so 2.5 needs half the channels as outliers: by default, the first half.
    `OutlierSplit.fit` picks them from data. `variant` is "mse", "unbiased" or "prod" (Algorithm 2).
    """

    def __init__(
        self,
        dim: int,
        bits: float,
        seed: int = 0,
        *,
        outliers: Sequence[int] | None = None,
        variant: str = "prod",
    ) -> None:
        dim, seed = check_integer("dim", dim, 4, MAX_DIM), check_integer("seed", seed, 0, MAX_SEED)
        count = _outlier_count(dim, bits)
        if outliers is None:
            outliers = range(count)
        chosen = sorted({check_integer("a channel", c, 0, dim - 1) for c in outliers})
        if len(chosen) != count:
            raise ValueError(
                f"{bits} bits need {count} distinct outlier channels, not {len(chosen)}"
            )
        if variant not in _VARIANTS:
            raise ValueError(f"variant must be one of {', '.join(_VARIANTS)}, not {variant!r}")
        self.bits = float(bits)
        super().__init__(dim, bits=self.bits, seed=seed, outliers=chosen, variant=variant)

        def part(size: int, bits: int, seed: int) -> Quantizer:
            if variant == "prod":
                return TurboQuantProd(size, bits, seed)
            return TurboQuantMSE(size, bits, seed, unbiased=variant == "unbiased")

        high = math.ceil(bits)
        self._high, self._low = part(count, high, seed), part(dim - count, high - 1, seed ^ 1)
        order = torch.tensor(chosen + sorted(set(range(dim)) - set(chosen)), device="cpu")
        self._order, self._inverse = DeviceCopies(order), DeviceCopies(order.argsort())
        # Encoding one vector shows how many bytes, scales and mapped entries the outliers take.
        zeros = torch.zeros(1, count, dtype=torch.float32, device="cpu")
        packed, scales = self._high.encode(zeros)
        self._high_bytes, self._high_scales = packed.shape[1], scales.shape[1]
        self._high_width = self._high.map(zeros).shape[1]

    @classmethod
    def fit(
        cls, sample: Vectors, bits: float, seed: int = 0, *, variant: str = "prod"
    ) -> "OutlierSplit":
        """Creates a split whose outliers are the highest-energy channels of `sample [..., dim]`."""
        x = torch.atleast_2d(as_tensor(sample)).flatten(0, -2).cpu()
        energy = torch.linalg.vector_norm(x.double(), dim=0)
        if not len(x) or not energy.isfinite().all():
            raise ValueError("the sample is empty, or holds NaN or infinity")
        outliers = energy.topk(_outlier_count(len(energy), bits)).indices.tolist()
        return cls(len(energy), bits, seed, outliers=outliers, variant=variant)

    @staticmethod
    def code_sizes(settings: dict[str, Any]) -> tuple[int, int]:
        part = TurboQuantProd if settings["variant"] == "prod" else TurboQuantMSE
        count, bits = len(settings["outliers"]), math.ceil(settings["bits"])
        high = part.code_sizes({"dim": count, "bits": bits})
        low = part.code_sizes({"dim": settings["dim"] - count, "bits": bits - 1})
        return high[0] + low[0], high[1] + low[1]

    def encode(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        high, low = self._split(x)
        packed, scales = zip(self._high.encode(high), self._low.encode(low), strict=True)
        return torch.cat(packed, 1), torch.cat(scales, 1)

    def expand(self, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        byte, scale = self._high_bytes, self._high_scales
        high = self._high.expand(packed[:, :byte], scales[:, :scale])
        return torch.cat([high, self._low.expand(packed[:, byte:], scales[:, scale:])], 1)

    def map(self, x: torch.Tensor) -> torch.Tensor:
        high, low = self._split(x)
        return torch.cat([self._high.map(high), self._low.map(low)], 1)

    def unmap(self, mapped: torch.Tensor) -> torch.Tensor:
        high, low = mapped.tensor_split([self._high_width], 1)
        outliers_first = torch.cat([self._high.unmap(high), self._low.unmap(low)], 1)
        return outliers_first[:, self._inverse.on_device_of(mapped)]

    def _split(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        return x[:, self._order.on_device_of(x)].tensor_split([self._high.dim], 1)


def _outlier_count(dim: int, bits: float) -> int:
    count = round(bits % 1 * dim) if 1 < bits < 8 else 0
    if not 2 <= count <= dim - 2:
        raise ValueError(
            f"bits must be a fraction between 1 and 8 that leaves two of the {dim} channels on "
            f"each side, not {bits!r}"
        )
    return count
