"""From a profile and a preset to each layer's codecs."""

from typing import NamedTuple

import torch

from tq_cache.presets import Preset
from tq_cache.profile import Profile
from tq_core import Codec, Segment, fit_codec
from tq_kernels import PageLayout


class LayerCodecs(NamedTuple):
    keys: Codec
    values: Codec

    @property
    def layout(self) -> PageLayout:
        return PageLayout(self.keys.segments, self.values.segments)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    def to(self, device: torch.device) -> "LayerCodecs":
        return LayerCodecs(self.keys.to(device), self.values.to(device))


def fit_codecs(profile: Profile, preset: Preset) -> dict[int, LayerCodecs]:
    """By layer number, on the CPU. Raises `ValueError` for a head size that pages cannot hold."""
    codecs = {}
    for number, (keys, values) in profile.layers.items():
        layout = PageLayout(
            (Segment(keys.mean.shape[1], preset.key_bits),),
            (Segment(values.mean.shape[1], preset.value_bits),),
        )
        codecs[number] = LayerCodecs(
            fit_codec(keys, layout.keys, seed=2 * number),
            fit_codec(values, layout.values, seed=2 * number + 1),
        )
    return codecs
