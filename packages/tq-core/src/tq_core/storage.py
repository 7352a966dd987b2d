"""Versioned, checksummed safetensors files, written atomically."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import safetensors
import safetensors.torch
import torch

from tq_core.atomic import write_file

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class FileFormat:
    """`kind` names the files in errors, which are raised as `error`."""

    kind: str
    version: int
    error: type[ValueError] = ValueError

    def write(self, path: StrPath, header: Any, tensors: Mapping[str, torch.Tensor]) -> None:
        """Readers see the old file or the new one, never a part. `header` must suit JSON.

        Refuses to replace a safetensors file of another kind, such as a model's weights.
        """
        if _declared_format(path) is not None and not self.is_format_of(path):
            raise self.error(
                f"{path} is not a TurboQuant {self.kind} file, and would be overwritten"
            )
        text = json.dumps(header)
        dense = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        metadata = {
            "format": f"turboquant-{self.kind}",
            "version": str(self.version),
            "header": text,
            "sha256": checksum(text, dense),
        }
        write_file(path, safetensors.torch.save(dense, metadata))

    def is_format_of(self, path: StrPath) -> bool:
        """Whether the file says that it is of this kind, in any version."""
        return _declared_format(path) == f"turboquant-{self.kind}"

    def read(self, path: StrPath) -> tuple[Any, dict[str, torch.Tensor]]:
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != f"turboquant-{self.kind}":
                    raise self.error(f"{path} is not a TurboQuant {self.kind} file")
                # Cloned, so that the result does not change or vanish with the file.
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except OSError as error:
            raise self.error(f"cannot read {path}: {error}") from error
        except safetensors.SafetensorError as error:
            raise self.error(f"{path} is damaged or is no {self.kind} file: {error}") from error
        if metadata.get("version") != str(self.version):
            raise self.error(
                f"{path} has format version {metadata.get('version')}, and this release reads "
                f"{self.version}. Upgrade TurboQuant."
            )
        if metadata.get("sha256") != checksum(metadata.get("header", ""), tensors):
            raise self.error(f"{path} is damaged: its checksum does not match")
        return json.loads(metadata["header"]), tensors


def _declared_format(path: StrPath) -> str | None:
    """None if there is no safetensors file at `path`."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises in an unreadable folder)
        return None
    try:
        with safetensors.safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("format", "")
    except (OSError, safetensors.SafetensorError):
        return None


def checksum(header: str, tensors: Mapping[str, torch.Tensor]) -> str:
    """The SHA-256 of `header` and of the CPU tensors' names, shapes, dtypes and bytes."""
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {list(tensor.shape)} {tensor.dtype}".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
