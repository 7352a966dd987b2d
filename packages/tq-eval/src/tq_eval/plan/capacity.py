"""Works out the bytes that vLLM reserves for one request, under each cache."""

import bisect
import collections
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tq_cache import PRESETS, Preset, Profile
from tq_cache.capture.identity import Identity
from tq_cache.capture.profile import LayerStatistics
from tq_cache.layer import LayerShape
from tq_cache.store import block_pool
from tq_cache.store.block_pool import LayerKind
from tq_cache.store.codecs import check_head_sizes, fit_codecs
from tq_core import Segment, Statistics
from tq_eval.plan.shapes import ELEMENT_BYTES, ModelShapes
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
    shapes: ModelShapes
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
        size = block_pool.block_tokens(
            sum(_token_bytes(layer, cache) for layer in layers),
            max((layer.state_bytes for layer in self.shapes.recurrent), default=0),
        )
        exact = [_token_elements(layer) * ELEMENT_BYTES for layer in layers]
        blocks, slots = block_pool.sink_blocks(preset.sinks, size)
        kinds = [*self._kinds(cache, tokens, size), LayerKind([slots * n for n in exact], blocks)]

        def plan(recent: int) -> block_pool.PoolPlan:
            in_flight = _STEPS_IN_FLIGHT, _STEPS_IN_FLIGHT * self.step_tokens
            held = block_pool.recent_blocks(preset.window - 1, recent, *in_flight, tokens)
            return block_pool.plan_pool([*kinds, LayerKind([recent * n for n in exact], held)])

        return min(map(plan, block_pool.RECENT_BLOCK_TOKENS), key=lambda x: x.cost).request_bytes

    def _kinds(self, cache: str, tokens: int, size: int) -> list[LayerKind]:
        """Returns the layers' own memory, in blocks of `size` tokens."""
        found = collections.defaultdict(list)
        for layer in self.shapes.attention:
            blocks, window = math.ceil(tokens / size), layer.sliding_window
            if window and window < tokens:
                held = window - 1 + _STEPS_IN_FLIGHT * self.step_tokens
                blocks = math.ceil(min(held, tokens) / size) + 1
            found["attention", blocks].append(size * _token_bytes(layer, cache))
        for state_bytes, copies in self.shapes.recurrent:
            found["recurrent", copies].append(state_bytes)
        return [LayerKind(sizes, blocks) for (_, blocks), sizes in found.items()]


def _token_elements(layer: LayerShape) -> int:
    return layer.num_kv_heads * layer.token_dim


@functools.cache
def _token_bytes(layer: LayerShape, cache: str) -> int:
    if cache in UNCOMPRESSED:
        return _token_elements(layer) * UNCOMPRESSED[cache]
    preset = PRESETS[cache]
    if preset.method != "shaped":
        return layer.num_kv_heads * _fitted_layout(layer, preset).token_bytes
    key_dim, value_dim = layer.stored_dims
    check_head_sizes(key_dim, value_dim)
    # Calibration shares the bits out between layers and sides, and keeps their mean.
    widest = PageLayout((Segment(key_dim, 4),), (Segment(value_dim, 4),))
    spared = _token_elements(layer) * (4 - preset.bits) / 8
    return math.ceil(layer.num_kv_heads * widest.token_bytes - spared)


def _fitted_layout(layer: LayerShape, preset: Preset) -> PageLayout:
    sides = [
        Statistics(torch.zeros(1, dim), torch.eye(dim)[None], torch.eye(dim)[None])
        for dim in layer.stored_dims
    ]
    profile = Profile(Identity("", {}), {0: LayerStatistics(*sides)})
    return fit_codecs(profile, preset, layer.is_mla)[0].layout
