"""From a profile and a preset to each layer's codecs."""

import math
from typing import NamedTuple

import torch

from tq_cache.allocation import allocate_bits
from tq_cache.presets import Preset
from tq_cache.profile import Profile
from tq_core import Codec, Segment, Statistics, fit_codec
from tq_core.baselines import GroupCodec, ProdCodec
from tq_kernels import PageLayout
from tq_kernels.layout import WIDTH_MULTIPLE

_KEYS, _VALUES = range(2)
_Side = tuple[int, int]
"""A layer's number, and keys or values."""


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
    """By layer number, on the CPU, without the skipped layers.

    Raises `ValueError` for a head size that pages cannot hold, or an unknown skipped layer.
    """
    if missing := set(preset.skip_layers) - profile.layers.keys():
        raise ValueError(f"cannot skip layer {min(missing)}: the model has {len(profile.layers)}")
    layers = {n: layer for n, layer in profile.layers.items() if n not in preset.skip_layers}
    if not layers:
        raise ValueError("every layer is skipped, which leaves nothing to compress")
    for keys, values in layers.values():
        PageLayout((Segment(keys.mean.shape[1], 4),), (Segment(values.mean.shape[1], 4),))
    sides = {(n, side): layer[side] for n, layer in layers.items() for side in (_KEYS, _VALUES)}
    bits = _shaped_bits(sides, preset) if preset.method == "shaped" else {}

    def fit(number: int, side: int) -> Codec:
        statistics, seed = sides[number, side], 2 * number + side
        dim = statistics.mean.shape[1]
        if preset.method == "shaped":
            return fit_codec(statistics, [Segment(dim, bits[number, side])], seed)
        if preset.method == "paper":
            return ProdCodec.fit(statistics, _outlier_sets(dim, preset.bits), seed)
        if side == _KEYS:
            return ProdCodec.fit(statistics, [Segment(dim, 3)], seed)
        return GroupCodec.fit(statistics, bits=2, group_size=32)

    return {n: LayerCodecs(fit(n, _KEYS), fit(n, _VALUES)) for n in layers}


def _shaped_bits(sides: dict[_Side, Statistics], preset: Preset) -> dict[_Side, int]:
    fixed = preset.key_bits, preset.value_bits
    bits = {name: given for name in sides if (given := fixed[name[1]])}
    free = [name for name in sides if name not in bits]
    costs = [sides[name].cost() for name in free]
    sizes = [sides[name].mean.numel() for name in free]
    # Softmax exponentiates a key's error. At one bit that costs far more than its square predicts.
    floors = [2 if name[1] == _KEYS else 1 for name in free]
    return bits | dict(zip(free, allocate_bits(costs, sizes, floors, preset.bits), strict=True))


def _outlier_sets(dim: int, bits: float) -> list[Segment]:
    if dim % (2 * WIDTH_MULTIPLE):
        raise ValueError(
            f"the paper presets need a head size that is a multiple of {2 * WIDTH_MULTIPLE}, "
            f"not {dim}; use a tq preset"
        )
    return [Segment(dim // 2, math.ceil(bits)), Segment(dim // 2, math.floor(bits))]
