"""Fits each layer's codecs to a profile and a preset."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tq_cache.capture.profile import LayerStatistics, Profile
from tq_cache.errors import UsageError
from tq_cache.presets import Preset
from tq_cache.store.allocation import allocate_bits
from tq_cache.store.codec_cache import LayerSide, cached_codecs
from tq_core import Codec, Segment, ShapedCodec, Statistics, fit_codec
from tq_core.baselines import GroupCodec, ProdCodec
from tq_kernels import LayerCache, PageLayout
from tq_kernels.layout import FIELDS, WIDTH_MULTIPLE

_KEYS, _VALUES = range(2)


class LayerCodecs(NamedTuple):
    """With `latent`, as in MLA, the values' codec is the leading part of the keys'."""

    keys: Codec
    values: Codec
    latent: bool = False

    @property
    def layout(self) -> PageLayout:
        return PageLayout(self.keys.segments, self.values.segments, self.latent)

    @property
    def token_dim(self) -> int:
        """Returns the elements of one exact token in one KV head."""
        return self.keys.dim + (0 if self.latent else self.values.dim)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    def to(self, device: torch.device) -> "LayerCodecs":
        return LayerCodecs(self.keys.to(device), self.values.to(device), self.latent)

    def over(
        self, pages: torch.Tensor, recent: torch.Tensor, sinks: torch.Tensor, num_sinks: int
    ) -> LayerCache:
        return LayerCache(self.keys, self.values, pages, recent, sinks, num_sinks, self.latent)


def fit_codecs(
    profile: Profile,
    preset: Preset,
    latent: bool = False,
    shard: Mapping[int, slice] | None = None,
    sliding: Collection[int] = (),
    use_disk: bool = False,
) -> dict[int, LayerCodecs]:
    """Returns CPU codecs by layer number, for all but the skipped layers.

    `latent` says that the profile is of MLA, where the RoPE key counts as the keys and the latent
    as the values. `shard` names the layers to fit, with their heads; bits are still shared out over
    the whole model. The `sliding` layers hold fewer tokens, so they trade no bits with the others.
    With `use_disk`, a tq preset's codecs are kept in the cache folder for the next start.
    Raises `ValueError` for a head size that pages cannot hold, or a skipped layer with no cache.
    """
    if missing := set(preset.skip_layers) - profile.layers.keys():
        raise UsageError(
            f"cannot skip layer {min(missing)}: the model has {len(profile.layers)} layers with a "
            f"KV cache of their own, numbered {', '.join(map(str, profile.layers))}"
        )
    if latent and preset.method != "shaped":
        raise UsageError(f"{preset.name} is not defined for MLA; use a tq preset, such as tq4")
    layers = {
        number: _latent_sides(layer) if latent else layer
        for number, layer in profile.layers.items()
        if number not in preset.skip_layers
    }
    if not layers:
        raise UsageError("every layer is skipped, which leaves nothing to compress")
    for keys, values in layers.values():
        check_head_sizes(keys.mean.shape[1], values.mean.shape[1])
    if shard is None:
        shard = dict.fromkeys(layers, slice(None))
    heads = {number: shard[number] for number in layers if number in shard}
    fit = functools.partial(_fit_sides, layers, preset, latent, heads, sliding)
    if use_disk and preset.method == "shaped":
        widths = preset.bits, preset.key_bits, preset.value_bits
        ranges = [(number, own.start, own.stop) for number, own in heads.items()]
        fitted = cached_codecs(
            profile, [widths, list(layers), latent, ranges, sorted(sliding)], fit
        )
    else:
        fitted = fit()

    def layer_codecs(number: int) -> LayerCodecs:
        keys, values = fitted[number, _KEYS], fitted[number, _VALUES]
        return LayerCodecs(ShapedCodec.join([values, keys]) if latent else keys, values, latent)

    return {number: layer_codecs(number) for number in heads}


def _fit_sides(
    layers: Mapping[int, LayerStatistics],
    preset: Preset,
    latent: bool,
    heads: Mapping[int, slice],
    sliding: Collection[int],
) -> dict[LayerSide, Any]:
    """Shares the bits out over all `layers`, and fits the keys and values of `heads`."""
    sides = {(n, side): layer[side] for n, layer in layers.items() for side in (_KEYS, _VALUES)}
    bits: dict[LayerSide, int] = {}
    if preset.method == "shaped":
        for slides in False, True:
            alike = {name: side for name, side in sides.items() if (name[0] in sliding) == slides}
            bits |= _shaped_bits(alike, preset, latent)

    def fit(number: int, side: int) -> Codec:
        statistics = Statistics(*(x[heads[number]] for x in vars(sides[number, side]).values()))
        dim, seed = statistics.mean.shape[1], 2 * number + side
        if preset.method == "shaped":
            return fit_codec(statistics, [Segment(dim, bits[number, side])], seed)
        if preset.method == "paper":
            return ProdCodec.fit(statistics, _outlier_sets(dim, preset.bits), seed)
        if side == _KEYS:
            return ProdCodec.fit(statistics, [Segment(dim, 3)], seed)
        return GroupCodec.fit(statistics, bits=2, group_size=32)

    return {(number, side): fit(number, side) for number, side in sides if number in heads}


def check_head_sizes(key_dim: int, value_dim: int) -> None:
    """Raises `UsageError` if pages cannot hold such heads."""
    try:
        PageLayout((Segment(key_dim, 4),), (Segment(value_dim, 4),))
    except ValueError as error:
        raise UsageError(str(error)) from error


def _latent_sides(layer: LayerStatistics) -> LayerStatistics:
    """Splits MLA into the RoPE key and the latent, whose error counts in keys and in values."""
    keys, values = layer
    lead, rope = slice(values.mean.shape[1]), slice(values.mean.shape[1], None)
    return LayerStatistics(
        Statistics(keys.mean[:, rope], keys.covariance[:, rope, rope], keys.metric[:, rope, rope]),
        replace(values, metric=values.metric + keys.metric[:, lead, lead]),
    )


def _shaped_bits(
    sides: dict[LayerSide, Statistics], preset: Preset, latent: bool
) -> dict[LayerSide, int]:
    fixed = preset.key_bits, preset.value_bits
    bits = {name: given for name in sides if (given := fixed[name[1]])}
    free = [name for name in sides if name not in bits]
    if preset.bits == max(FIELDS):
        # There is nothing to share out, and the costs would take two eigendecompositions a head.
        return bits | dict.fromkeys(free, max(FIELDS))
    costs = [sides[name].cost() for name in free]
    sizes = [sides[name].mean.numel() for name in free]
    # Softmax exponentiates a key's error. At one bit that costs far more than its square predicts.
    floors = [2 if latent or name[1] == _KEYS else 1 for name in free]
    return bits | dict(zip(free, allocate_bits(costs, sizes, floors, preset.bits), strict=True))


def _outlier_sets(dim: int, bits: float) -> list[Segment]:
    if dim % (2 * WIDTH_MULTIPLE):
        raise UsageError(
            f"the paper presets need a head size that is a multiple of {2 * WIDTH_MULTIPLE}, "
            f"not {dim}; use a tq preset"
        )
    return [Segment(dim // 2, math.ceil(bits)), Segment(dim // 2, math.floor(bits))]
