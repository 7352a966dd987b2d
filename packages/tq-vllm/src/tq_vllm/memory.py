"""What a compressed layer asks of vLLM's block pool: pages, recent tokens and sinks.

vLLM gives a layer one kind of memory, so the others belong to companion layers.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backend import max_decode_query_len
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, KVQuantMode

from tq_cache import Preset, pool
from tq_cache.codecs import LayerCodecs
from tq_vllm import host
from tq_vllm.backend import RecentBackend, SinksBackend, TurboQuantBackend
from tq_vllm.layers import Layer
from tq_vllm.managers import PagesManager, RecentManager, SinkManager, SlidingPagesManager
from tq_vllm.ranks import Ranks


class Names(NamedTuple):
    pages: str
    recent: str
    sinks: str


SUFFIXES = Names(".tq_pages", ".tq_recent", ".tq_sinks")

_ALIGNMENT = 256
"""Of blocks, in bytes. It keeps the addresses in a table of pages within 32 bits."""


@dataclass(eq=False)
class _Companion(AttentionLayerBase):
    attn_backend: type
    config: KVCacheLayerConfig
    kv_cache: torch.Tensor

    def get_attn_backend(self) -> type:
        return self.attn_backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        return self.config


def recurrent_layers(config: VllmConfig) -> dict[str, Any]:
    context = config.compilation_config.static_forward_context
    return {name: layer for name, layer in context.items() if isinstance(layer, MambaBase)}


def set_block_size(config: VllmConfig, codecs: list[LayerCodecs], ranks: Ranks) -> None:
    """One size for every rank, in place of the platform's."""
    cache = config.cache_config
    pages = sum(len(own.keys.mean) * own.layout.token_bytes for own in codecs)
    states = [
        x.get_kv_cache_spec(config).page_size_bytes for x in recurrent_layers(config).values()
    ]
    needs = zip(*ranks.gather((pages, max(states, default=0))), strict=True)
    size = pool.block_tokens(*map(max, needs))
    if cache.user_specified_block_size:
        size = max(size, cache.block_size)
    elif config.kv_transfer_config is not None:
        size = max(size, pool.OFFLOAD_BLOCK_TOKENS)
    cache.block_size = size
    if config.model_config.is_hybrid and cache.enable_prefix_caching:
        cache.mamba_block_size = size


def request_memory(
    config: VllmConfig, layer: Layer, codecs: LayerCodecs, preset: Preset, shadow: bool
) -> Names:
    """With `shadow` the layer keeps its own cache, and a companion holds the pages too."""
    size, dtype = config.cache_config.block_size, layer.module.act_dtype
    exact = AttentionSpec(
        block_size=size,
        num_kv_heads=layer.module.num_kv_heads,
        head_size=codecs.token_dim,
        head_size_v=0,
        dtype=dtype,
    )
    packed = replace(
        exact,
        dtype=torch.uint8,
        kv_quant_mode=KVQuantMode.CUSTOM,
        state_content_bytes=codecs.layout.token_bytes,
        block_stride_alignment=_ALIGNMENT,
    )
    decode_tokens = max_decode_query_len(config)
    if window := layer.scoring.sliding_window:
        pages = SlidingPagesManager.layer_config(
            packed, sliding_window=window, decode_tokens=decode_tokens
        )
    else:
        pages = PagesManager.layer_config(packed, decode_tokens=decode_tokens)
    recent = RecentManager.layer_config(
        exact,
        reach=preset.window - 1,
        lookahead=config.num_lookahead_tokens + config.num_speculative_tokens,
        steps_in_flight=config.max_concurrent_batches,
    )
    # A block of sinks stands for as many tokens as one of pages, but has slots only for the sinks.
    blocks, slots = pool.sink_blocks(preset.sinks, size)
    slotted = replace(
        exact, state_content_bytes=cdiv(slots * codecs.token_dim, size) * dtype.itemsize
    )
    if config.kv_transfer_config is not None:
        # Connectors know only full and sliding groups, so the sinks travel in the pages' blocks.
        sinks = replace(pages, spec=slotted)
    else:
        sinks = SinkManager.layer_config(slotted, blocks=blocks, decode_tokens=decode_tokens)

    names = Names(*(layer.name + suffix for suffix in SUFFIXES))
    context = config.compilation_config.static_forward_context
    context[names.recent] = _Companion(RecentBackend, recent, torch.empty(0))
    context[names.sinks] = _Companion(SinksBackend, sinks, torch.empty(0))
    if shadow:
        context[names.pages] = _Companion(TurboQuantBackend, pages, torch.empty(0))
        return names
    host.set_cache_config(layer.module, pages)
    return names._replace(pages=layer.name)
