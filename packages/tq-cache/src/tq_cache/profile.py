"""A model's per-head statistics, and the file that holds them."""

import hashlib
import json
import os
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch

from tq_cache.identity import Identity
from tq_core import Statistics

FORMAT = "turboquant-profile"
FORMAT_VERSION = "1"

StrPath = str | os.PathLike[str]


class ProfileError(ValueError):
    """A profile is missing or damaged, or does not fit the model."""


class LayerStatistics(NamedTuple):
    keys: Statistics
    values: Statistics


@dataclass(frozen=True, eq=False)
class Profile:
    """Statistics by layer number. They do not depend on the preset."""

    identity: Identity
    layers: dict[int, LayerStatistics]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def save(self, path: StrPath) -> None:
        """Readers see the old file or the new one, never a part."""
        path, tensors = Path(path), self._tensors()
        identity = json.dumps(asdict(self.identity))
        metadata = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "identity": identity,
            "sha256": _checksum(identity, tensors),
        }
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(safetensors.torch.save(tensors, metadata))
            draft.replace(path)

    @classmethod
    def load(cls, path: StrPath, model: Identity | None = None) -> "Profile":
        """Raises `ProfileError`, also if `model` is given and the profile is not that model's."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != FORMAT:
                    raise ProfileError(f"{path} is not a TurboQuant profile")
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except OSError as error:
            raise ProfileError(f"cannot read the profile {path}: {error}") from error
        except safetensors.SafetensorError as error:
            raise ProfileError(f"{path} is damaged or is not a profile: {error}") from error
        if metadata.get("version") != FORMAT_VERSION:
            raise ProfileError(
                f"{path} has format version {metadata.get('version')}, and this release reads "
                f"{FORMAT_VERSION}. Upgrade tq-cache."
            )
        if metadata.get("sha256") != _checksum(metadata.get("identity", ""), tensors):
            raise ProfileError(f"{path} is damaged: its checksum does not match")
        identity = Identity(**json.loads(metadata["identity"]))
        if model and (difference := identity.difference(model)):
            raise ProfileError(
                f"{path} is not this model's profile: {difference}. "
                "Name no profile to have one made automatically."
            )

        def statistics(prefix: str) -> Statistics:
            return Statistics(*(tensors[f"{prefix}.{n}"] for n in ("mean", "covariance", "metric")))

        numbers = sorted({int(name.partition(".")[0]) for name in tensors})
        layers = {
            n: LayerStatistics(statistics(f"{n}.keys"), statistics(f"{n}.values")) for n in numbers
        }
        return cls(identity, layers)

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {
            f"{number}.{side}.{name}": tensor.contiguous()
            for number, layer in self.layers.items()
            for side, statistics in layer._asdict().items()
            for name, tensor in vars(statistics).items()
        }


def _checksum(identity: str, tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(identity.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {list(tensor.shape)} {tensor.dtype}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
