"""Quantized vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tq_core.storage import FileFormat, StrPath

_FORMAT = FileFormat("codes", version=1)


@dataclass(frozen=True, eq=False)
class Codes:
    """uint8 `packed[..., bytes]` and floating `scales[..., count]`, for vectors of leading `shape`.

    `settings` identifies the quantizer that made them; `Quantizer.of(codes)` rebuilds it.
    """

    packed: torch.Tensor
    scales: torch.Tensor
    settings: dict[str, Any]

    def __post_init__(self) -> None:
        if self.packed.dtype != torch.uint8 or not self.scales.is_floating_point():
            raise ValueError(
                f"packed must be uint8 and scales floating, not {self.packed.dtype} and "
                f"{self.scales.dtype}"
            )
        if not self.packed.ndim or not self.scales.ndim or self.scales.shape[:-1] != self.shape:
            raise ValueError(
                f"scales of shape {list(self.scales.shape)} do not fit packed codes of shape "
                f"{list(self.packed.shape)}"
            )

    @property
    def shape(self) -> torch.Size:
        return self.packed.shape[:-1]

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.scales.nbytes

    def __len__(self) -> int:
        return len(self.packed[..., 0])

    def __getitem__(self, index: Any) -> "Codes":
        """Indexes the leading dimensions, as on a tensor."""
        leading = (*(index if isinstance(index, tuple) else (index,)), slice(None))
        return Codes(self.packed[leading], self.scales[leading], self.settings)

    def to(self, device: torch.device | str) -> "Codes":
        return Codes(self.packed.to(device), self.scales.to(device), self.settings)

    @classmethod
    def cat(cls, parts: Sequence["Codes"]) -> "Codes":
        """Join along the first dimension."""
        if not parts or any(part.settings != parts[0].settings or not part.shape for part in parts):
            raise ValueError("cat takes one or more batches of codes, all from the same quantizer")
        packed, scales = torch.cat([p.packed for p in parts]), torch.cat([p.scales for p in parts])
        return cls(packed, scales, parts[0].settings)

    def save(self, path: StrPath) -> None:
        _FORMAT.write(path, self.settings, {"packed": self.packed, "scales": self.scales})

    @classmethod
    def load(cls, path: StrPath) -> "Codes":
        """On the CPU. Raises `ValueError` if the file is missing, invalid or of a later version."""
        from tq_core.quantizer import Quantizer  # That module imports this one.

        settings, tensors = _FORMAT.read(path)
        try:
            codes = cls(tensors["packed"], tensors["scales"], settings)
            Quantizer.check(codes)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} does not hold valid codes: {cause}") from error
        return codes
