"""The bytes that vLLM reserves for one request, under each cache."""

import bisect
import collections
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tq_cache import PRESETS, Preset, Profile, pool
from tq_cache.codecs import check_head_sizes, fit_codecs
from tq_cache.identity import Identity
from tq_cache.pool import Kind
from tq_cache.profile import LayerStatistics
from tq_core import Segment, Statistics
from tq_eval.plan.shapes import ELEMENT_BYTES, Attention, Shapes
from tq_kernels import PAGE_TOKENS, PageLayout

UNCOMPRESSED = {"bf16": ELEMENT_BYTES, "fp8": 1}

_STEPS_IN_FLIGHT = 2


class Row(NamedTuple):
    cache: str
    bytes_per_token: int
    longest_context: int
    sequences: float


@dataclass(frozen=True)
class Planner:
    shapes: Shapes
    step_tokens: int

    def row(self, cache: str, memory: int, context: int, limit: int) -> Row:
        """Raises `UsageError` if the preset cannot hold this model's heads."""

        def overflows(tokens: int) -> bool:
            return self.request_bytes(cache, tokens) > memory

        return Row(
            cache,
            sum(_token_bytes(layer, cache) for layer in self.shapes.attention),
            bisect.bisect_left(range(1, limit + 1), True, key=overflows),
            memory / self.request_bytes(cache, context),
        )

    def request_bytes(self, cache: str, tokens: int) -> int:
        if cache in UNCOMPRESSED:
            kinds = self._kinds(cache, tokens, PAGE_TOKENS)
            return sum(sum(kind.layer_bytes) * kind.blocks for kind in kinds)
        preset, layers = PRESETS[cache], self.shapes.attention
        size = pool.block_tokens(
            sum(_token_bytes(layer, cache) for layer in layers),
            max((layer.state_bytes for layer in self.shapes.recurrent), default=0),
        )
        exact = [layer.elements * ELEMENT_BYTES for layer in layers]
        blocks, slots = pool.sink_blocks(preset.sinks, size)
        kinds = [*self._kinds(cache, tokens, size), Kind([slots * n for n in exact], blocks)]

        def plan(recent: int) -> pool.Pool:
            in_flight = _STEPS_IN_FLIGHT, _STEPS_IN_FLIGHT * self.step_tokens
            held = pool.recent_blocks(preset.window - 1, recent, *in_flight, tokens)
            return pool.plan_pool([*kinds, Kind([recent * n for n in exact], held)])

        return min(map(plan, pool.RECENT_BLOCK_TOKENS), key=lambda x: x.cost).request_bytes

    def _kinds(self, cache: str, tokens: int, size: int) -> list[Kind]:
        """The layers' own memory, in blocks of `size` tokens."""
        found = collections.defaultdict(list)
        for layer in self.shapes.attention:
            blocks, window = math.ceil(tokens / size), layer.window
            if window and window < tokens:
                held = window - 1 + _STEPS_IN_FLIGHT * self.step_tokens
                blocks = math.ceil(min(held, tokens) / size) + 1
            found["attention", blocks].append(size * _token_bytes(layer, cache))
        for state_bytes, copies in self.shapes.recurrent:
            found["recurrent", copies].append(state_bytes)
        return [Kind(sizes, blocks) for (_, blocks), sizes in found.items()]


@functools.cache
def _token_bytes(layer: Attention, cache: str) -> int:
    if cache in UNCOMPRESSED:
        return layer.elements * UNCOMPRESSED[cache]
    preset = PRESETS[cache]
    if preset.method != "shaped":
        return layer.heads * _fitted_layout(layer, preset).token_bytes
    check_head_sizes(layer.key_dim, layer.value_dim)
    # Calibration shares the bits out between layers and sides, and keeps their mean.
    widest = PageLayout((Segment(layer.key_dim, 4),), (Segment(layer.value_dim, 4),))
    spared = layer.elements * (4 - preset.bits) / 8
    return math.ceil(layer.heads * widest.token_bytes - spared)


def _fitted_layout(layer: Attention, preset: Preset) -> PageLayout:
    sides = [
        Statistics(torch.zeros(1, dim), torch.eye(dim)[None], torch.eye(dim)[None])
        for dim in (layer.key_dim, layer.value_dim)
    ]
    profile = Profile(Identity("", {}), {0: LayerStatistics(*sides)})
    return fit_codecs(profile, preset, layer.latent)[0].layout
