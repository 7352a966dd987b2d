"""Describes what a compressed layer needs from vLLM's block pool: pages, recent tokens, sinks."""

from dataclasses import replace
from typing import NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backend import max_decode_query_len
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, KVQuantMode

from tq_cache import Preset
from tq_cache.store import block_pool
from tq_cache.store.codecs import LayerCodecs
from tq_vllm.layers import VllmLayer, recurrent_layers
from tq_vllm.ranks import Ranks
from tq_vllm.store.managers import PagesManager, RecentManager, SinkManager, SlidingPagesManager

_BLOCK_ALIGNMENT_BYTES = 256
"""Aligning blocks to this keeps the addresses in a page table within 32 bits."""


class PoolSpecs(NamedTuple):
    pages: KVCacheLayerConfig
    recent: KVCacheLayerConfig
    sinks: KVCacheLayerConfig


def set_block_size(config: VllmConfig, codecs: list[LayerCodecs], ranks: Ranks) -> None:
    """Chooses one block size for every rank, in place of the platform's."""
    cache = config.cache_config
    pages = sum(len(own.keys.mean) * own.layout.token_bytes for own in codecs)
    states = [
        x.get_kv_cache_spec(config).page_size_bytes for x in recurrent_layers(config).values()
    ]
    needs = zip(*ranks.gather((pages, max(states, default=0))), strict=True)
    size = block_pool.block_tokens(*map(max, needs))
    if cache.user_specified_block_size:
        size = max(size, cache.block_size)
    elif config.kv_transfer_config is not None:
        size = max(size, block_pool.OFFLOAD_BLOCK_TOKENS)
    cache.block_size = size
    if config.model_config.is_hybrid and cache.enable_prefix_caching:
        cache.mamba_block_size = size


def pool_specs(
    config: VllmConfig, layer: VllmLayer, codecs: LayerCodecs, preset: Preset
) -> PoolSpecs:
    """Returns each pool's spec and block manager. The block size must have been set."""
    size, dtype = config.cache_config.block_size, layer.module.act_dtype
    exact = AttentionSpec(
        block_size=size,
        num_kv_heads=layer.shape.num_kv_heads,
        head_size=codecs.token_dim,
        head_size_v=0,
        dtype=dtype,
    )
    packed = replace(
        exact,
        dtype=torch.uint8,
        kv_quant_mode=KVQuantMode.CUSTOM,
        state_content_bytes=codecs.layout.token_bytes,
        block_stride_alignment=_BLOCK_ALIGNMENT_BYTES,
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
    blocks, slots = block_pool.sink_blocks(preset.sinks, size)
    slotted = replace(
        exact, state_content_bytes=cdiv(slots * codecs.token_dim, size) * dtype.itemsize
    )
    if config.kv_transfer_config is not None:
        # Connectors know only full and sliding groups, so the sinks travel in the pages' blocks.
        sinks = replace(pages, spec=slotted)
    else:
        sinks = SinkManager.layer_config(slotted, blocks=blocks, decode_tokens=decode_tokens)
    return PoolSpecs(pages, recent, sinks)
