"""Defines the container for quantized vectors, and its file format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tq_core.methods import check_codes
from tq_core.storage import FileFormat, StrPath

_FORMAT = FileFormat("codes", version=1)


@dataclass(frozen=True, eq=False)
class Codes:
    """Holds quantized vectors as uint8 `packed [*shape, bytes]` and float `scales [*shape, count]`.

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
        if not isinstance(index, tuple):
            index = (index,)
        leading = (*index, slice(None))
        return Codes(self.packed[leading], self.scales[leading], self.settings)

    def to(self, device: torch.device | str) -> "Codes":
        return Codes(self.packed.to(device), self.scales.to(device), self.settings)

    @classmethod
    def cat(cls, parts: Sequence["Codes"]) -> "Codes":
        """Concatenates codes from one quantizer along the first dimension."""
        if not parts or any(part.settings != parts[0].settings or not part.shape for part in parts):
            raise ValueError("cat takes one or more batches of codes, all from the same quantizer")
        packed, scales = torch.cat([p.packed for p in parts]), torch.cat([p.scales for p in parts])
        return cls(packed, scales, parts[0].settings)

    def save(self, path: StrPath) -> None:
        _FORMAT.write(path, self.settings, {"packed": self.packed, "scales": self.scales})

    @classmethod
    def load(cls, path: StrPath) -> "Codes":
        """Loads codes onto the CPU.

        Raises `ValueError` if the file is missing, invalid or of a later version.
        """
        settings, tensors = _FORMAT.read(path)
        try:
            codes = cls(tensors["packed"], tensors["scales"], settings)
            check_codes(codes.packed, codes.scales, settings)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} does not hold valid codes: {cause}") from error
        return codes
