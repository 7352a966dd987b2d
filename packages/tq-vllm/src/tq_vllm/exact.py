"""Companion layers, which ask vLLM for the memory of a compressed layer's exact tokens."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.utils.math_utils import cdiv
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig

from tq_cache import Preset
from tq_kernels import PAGE_TOKENS
from tq_vllm.backend import RECENT_SUFFIX, SINKS_SUFFIX, RecentBackend, SinksBackend
from tq_vllm.managers import RecentManager, SinkManager


@dataclass(eq=False)
class _Companion(AttentionLayerBase):
    attn_backend: type
    config: KVCacheLayerConfig
    kv_cache: torch.Tensor

    def get_attn_backend(self) -> type:
        return self.attn_backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        return self.config


def add_companions(config: VllmConfig, layers: list[Any], preset: Preset) -> None:
    """All groups draw blocks of one size, so exact blocks get as many tokens as fit in a page."""
    page_bytes = sum(layer.num_kv_heads * layer.impl.codecs.layout.page_bytes for layer in layers)
    exact_bytes = sum(
        layer.num_kv_heads * (layer.head_size + layer.head_size_v) * layer.dtype.itemsize
        for layer in layers
    )
    block_size = math.gcd(PAGE_TOKENS, 1 << (page_bytes // exact_bytes).bit_length() - 1)
    context = config.compilation_config.static_forward_context
    for layer in layers:
        spec = AttentionSpec(
            block_size=block_size,
            num_kv_heads=layer.num_kv_heads,
            head_size=layer.head_size,
            head_size_v=layer.head_size_v,
            dtype=layer.dtype,
        )
        recent = RecentManager.layer_config(
            spec, window=preset.window, steps_in_flight=config.max_concurrent_batches
        )
        sinks = SinkManager.layer_config(spec, blocks=max(1, cdiv(preset.sinks, block_size)))
        context[layer.layer_name + RECENT_SUFFIX] = _Companion(
            RecentBackend, recent, torch.empty(0)
        )
        context[layer.layer_name + SINKS_SUFFIX] = _Companion(SinksBackend, sinks, torch.empty(0))
