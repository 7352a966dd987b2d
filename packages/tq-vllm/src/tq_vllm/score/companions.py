"""The layers that own a compressed layer's other pools. They have metadata but never run."""

from dataclasses import dataclass

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

from tq_vllm import host
from tq_vllm.layers import VllmLayer
from tq_vllm.score.backend import TurboQuantBackend
from tq_vllm.score.base import PooledBackend
from tq_vllm.score.metadata import RecentBuilder
from tq_vllm.store.pools import COMPANION_SUFFIXES, PoolNames
from tq_vllm.store.specs import PoolSpecs


class RecentBackend(PooledBackend):
    builder = RecentBuilder


class SinksBackend(PooledBackend):
    pass


@dataclass(eq=False)
class _Companion(AttentionLayerBase):
    attn_backend: type
    config: KVCacheLayerConfig
    kv_cache: torch.Tensor

    def get_attn_backend(self) -> type:
        return self.attn_backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        return self.config


def request_pools(
    config: VllmConfig, layer: VllmLayer, specs: PoolSpecs, shadow: bool
) -> PoolNames:
    """Has vLLM allocate a layer's pools, and returns the names of the layers that own them.

    With `shadow` the layer keeps its uncompressed cache, so a companion owns the pages too.
    """
    names = PoolNames(*(layer.name + suffix for suffix in COMPANION_SUFFIXES))
    host.add_layer(config, names.recent, _Companion(RecentBackend, specs.recent, torch.empty(0)))
    host.add_layer(config, names.sinks, _Companion(SinksBackend, specs.sinks, torch.empty(0)))
    if shadow:
        pages = _Companion(TurboQuantBackend, specs.pages, torch.empty(0))
        host.add_layer(config, names.pages, pages)
        return names
    host.set_cache_config(layer.module, specs.pages)
    return names._replace(pages=layer.name)
