"""The file that holds a filled cache. `docs/profiles.md` lists its tensors."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch

from tq_cache.capture.identity import Identity
from tq_cache.capture.text import CalibrationText, own_text_digest
from tq_cache.errors import UsageError
from tq_cache.hf.contents import CacheContents
from tq_cache.presets import OPTIONS, Preset
from tq_cache.store.codecs import LayerCodecs
from tq_cache.store.sequence_pools import pools_of
from tq_core import Codec
from tq_core.storage import FileFormat, StrPath

_CODEC_TOLERANCE = 1e-3
"""This is well above float32's rounding, and well below the error of a 4-bit code."""


class CacheFileError(UsageError):
    """A saved cache is missing or damaged, or does not fit the model or its profile."""


_FORMAT = FileFormat("cache", version=1, error=CacheFileError)


def write_cache(
    path: StrPath,
    contents: CacheContents,
    preset: Preset,
    identity: Identity,
    codecs: Mapping[int, LayerCodecs],
) -> None:
    tensors: dict[str, Any] = _fingerprints(codecs)
    for store in contents.stores.values():
        for number, layer in store.layers.items():
            tensors |= {f"{number}.{name}": pool for name, pool in pools_of(layer).items()}
    for number, exact in contents.exact.items():
        tensors |= {f"{number}.keys": exact.keys, f"{number}.values": exact.values}
    for number, recurrent in contents.recurrent.items():
        for i, state in recurrent.conv_states.items():
            if state is not None:
                # While the past is recorded, earlier inputs come before the kernel's.
                tensors[f"{number}.conv.{i}"] = state[..., -recurrent.conv_kernel_size[i] :]
        tensors |= {f"{number}.recurrent.{i}": x for i, x in recurrent.recurrent_states.items()}
    log = contents.log
    tensors |= {"real": contents.padding.real, "ids": log.ids, "positions": log.positions}
    header = {
        "model": asdict(identity),
        "preset": preset.name,
        "options": {name: getattr(preset, name) for name in OPTIONS},
        "columns": contents.padding.length,
        "was_cropped": contents.was_cropped,
        "stores": {str(window or 0): store.extents() for window, store in contents.stores.items()},
    }
    _FORMAT.write(path, header, {name: x for name, x in tensors.items() if x is not None})


@dataclass(frozen=True)
class SavedCache:
    path: StrPath
    header: dict[str, Any]
    tensors: dict[str, torch.Tensor]

    @classmethod
    def read(cls, path: StrPath) -> "SavedCache":
        return cls(path, *_FORMAT.read(path))

    @property
    def identity(self) -> Identity:
        """Returns the identity of the profile that the cache was made with."""
        return Identity(**self.header["model"])

    def check_model(self, model: Identity) -> None:
        if difference := self.identity.difference(model):
            raise CacheFileError(f"{self.path} is not this model's cache: {difference}")

    def check_text(self, text: CalibrationText) -> None:
        """Spares a calibration that could not give the cache's profile."""
        digest = own_text_digest(self.identity)
        if digest != text.own_digest:
            remedy = "Pass the text= that it was made with" if digest else "Omit text="
            raise CacheFileError(
                f"{self.path} was compressed with the profile of another text. {remedy}, or "
                "pass its profile as profile=path."
            )

    def check_codecs(self, codecs: Mapping[int, LayerCodecs]) -> None:
        """Pages mean something only to the codecs that wrote them, which come from the profile."""
        for name, own in _fingerprints(codecs).items():
            saved = self.tensors.get(name)
            if (
                saved is None
                or saved.shape != own.shape
                or not ((saved - own).norm(dim=-1) <= _CODEC_TOLERANCE * own.norm(dim=-1)).all()
            ):
                raise CacheFileError(
                    f"{self.path} was compressed with another profile. Save that one with "
                    "cache.profile.save(path), and pass it to load as profile=path."
                )

    def restore(self, contents: CacheContents, devices: Mapping[int, torch.device]) -> None:
        """Fills empty `contents`. `devices` has each layer's."""
        if not (columns := self.header["columns"]):
            return
        try:
            self._restore_layers(contents, devices, columns)
        except (KeyError, ValueError) as error:
            raise CacheFileError(f"{self.path} does not fit its own header: {error!r}") from error
        contents.padding.length, contents.padding.real = columns, self.tensors.get("real")
        contents.log.ids, contents.log.positions = map(self.tensors.get, ("ids", "positions"))
        contents.was_cropped = self.header["was_cropped"]

    def _restore_layers(
        self, contents: CacheContents, devices: Mapping[int, torch.device], columns: int
    ) -> None:
        def saved(number: int, name: str) -> torch.Tensor:
            return self.tensors[f"{number}.{name}"].to(devices[number])

        for window, store in contents.stores.items():
            pools = {
                number: [saved(number, name) for name in ("pages", "recent", "sinks")]
                for number in contents.compressed[window]
            }
            store.restore(self.header["stores"][str(window or 0)], pools)
        for number, exact in contents.exact.items():
            exact.update(saved(number, "keys"), saved(number, "values"))
            if exact.is_sliding:
                exact.cumulative_length = columns
        for number, recurrent in contents.recurrent.items():
            for i in range(recurrent.number_of_states):
                if f"{number}.conv.{i}" in self.tensors:
                    recurrent.update_conv_state(saved(number, f"conv.{i}"), state_idx=i)
                if f"{number}.recurrent.{i}" in self.tensors:
                    recurrent.update_recurrent_state(saved(number, f"recurrent.{i}"), state_idx=i)
            if hasattr(recurrent, "cumulative_length_linear"):
                recurrent.cumulative_length_linear.fill_(columns)


def _fingerprints(codecs: Mapping[int, LayerCodecs]) -> dict[str, torch.Tensor]:
    return {
        f"{number}.{side}_codec": _fingerprint(codec)
        for number, layer in codecs.items()
        for side, codec in (("key", layer.keys), ("value", layer.values))
    }


def _fingerprint(codec: Codec) -> torch.Tensor:
    """Returns what fixed codes decode to. The codec's matrices would often outweigh the pages."""
    codes = [torch.arange(s.width, device="cpu") ** 2 // 3 % 2**s.bits for s in codec.segments]
    heads, count = len(codec.mean), sum(segment.scales for segment in codec.segments)
    scales = torch.full((heads, 1, count), 0.1, dtype=torch.float32, device="cpu")
    return codec.to("cpu").decode(torch.cat(codes).expand(heads, 1, -1), scales)[:, 0]
