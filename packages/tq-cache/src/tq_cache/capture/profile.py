"""A model's per-head statistics, and the file that holds them."""

from dataclasses import asdict, dataclass, fields
from typing import NamedTuple

import torch

from tq_cache.capture.identity import Identity
from tq_cache.errors import UsageError
from tq_core import Statistics
from tq_core.storage import FileFormat, StrPath, checksum


class ProfileError(UsageError):
    """A profile is missing or damaged, or does not fit the model."""


_FORMAT = FileFormat("profile", version=1, error=ProfileError)


class LayerStatistics(NamedTuple):
    keys: Statistics
    values: Statistics


@dataclass(frozen=True, eq=False)
class Profile:
    """Statistics by layer number, with all metrics in one unit. They suit every preset."""

    identity: Identity
    layers: dict[int, LayerStatistics]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def digest(self) -> str:
        """Changes with any of the statistics."""
        return checksum("", self._tensors())

    def save(self, path: StrPath) -> None:
        """Readers see the old file or the new one, never a part."""
        _FORMAT.write(path, asdict(self.identity), self._tensors())

    @classmethod
    def load(cls, path: StrPath, model: Identity | None = None) -> "Profile":
        """Raises `ProfileError`, also if `model` is given and the profile is not that model's."""
        header, tensors = _FORMAT.read(path)
        identity = Identity(**header)
        if model and (difference := identity.difference(model)):
            raise ProfileError(
                f"{path} is not this model's profile: {difference}. "
                "Name no profile to have one made automatically."
            )

        def layer(number: int) -> LayerStatistics:
            keys, values = (
                Statistics(*(tensors[f"{number}.{side}.{f.name}"] for f in fields(Statistics)))
                for side in LayerStatistics._fields
            )
            return LayerStatistics(keys, values)

        try:
            numbers = sorted({int(name.partition(".")[0]) for name in tensors})
            return cls(identity, {number: layer(number) for number in numbers})
        except (KeyError, ValueError) as error:
            raise ProfileError(f"{path} does not hold valid statistics: {error!r}") from error

    @staticmethod
    def is_file(path: StrPath) -> bool:
        """Returns whether `path` holds a profile, of any model and format version."""
        return _FORMAT.is_format_of(path)

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {
            f"{number}.{side}.{name}": tensor
            for number, layer in self.layers.items()
            for side, statistics in layer._asdict().items()
            for name, tensor in vars(statistics).items()
        }
