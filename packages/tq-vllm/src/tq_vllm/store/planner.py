"""Assigns layers to KV cache groups, and reports the gain over an uncompressed cache."""

from dataclasses import asdict, replace

from vllm.config import CacheConfig, VllmConfig
from vllm.v1.attention.backend import max_decode_query_len
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder, can_share_block_table
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheGroup,
    KVCacheLayerConfig,
    KVQuantMode,
)

from tq_cache import UsageError
from tq_cache.store.block_pool import RECENT_BLOCK_TOKENS, LayerKind, PoolPlan, plan_pool
from tq_vllm.log import logger
from tq_vllm.options import read_options
from tq_vllm.store.managers import PagesManager, RecentManager, SlidingPagesManager
from tq_vllm.store.pools import COMPANION_SUFFIXES

Layers = dict[str, KVCacheLayerConfig]

_PAGE_MANAGERS = {FullAttentionManager: PagesManager, SlidingWindowManager: SlidingPagesManager}


class KVCachePlanner(DefaultKVCacheConfigBuilder):
    """vLLM's own grouping makes a block as wide as the widest kind, which can undo the saving."""

    def get_kv_cache_groups(
        self, vllm_config: VllmConfig, layer_configs: Layers
    ) -> list[KVCacheGroup]:
        if not any(name.endswith(COMPANION_SUFFIXES) for name in layer_configs):
            return super().get_kv_cache_groups(vllm_config, layer_configs)
        kinds = _kinds({n: _like_pages(vllm_config, x) for n, x in layer_configs.items()})
        choices = (_plan(vllm_config, kinds, size) for size in RECENT_BLOCK_TOKENS)
        pool, groups = min(choices, key=lambda choice: choice[0].cost)
        _report(vllm_config, uncompressed_bytes(vllm_config, layer_configs) / pool.request_bytes)
        return groups


def _like_pages(config: VllmConfig, layer: KVCacheLayerConfig) -> KVCacheLayerConfig:
    """Skipped and draft layers take the pages' manager, or they could not share their groups."""
    if (manager := _PAGE_MANAGERS.get(layer.manager_cls)) is None:
        return layer
    params = asdict(layer.manager_config.params) | {"decode_tokens": max_decode_query_len(config)}
    return replace(layer, manager_config=manager.config(**params))


def _kinds(layers: Layers) -> list[Layers]:
    """Partitions the layers into kinds. Any layers of one kind may share a block table."""
    kinds: list[Layers] = []
    for name, layer in layers.items():
        like = (kind for kind in kinds if can_share_block_table({**kind, name: layer}))
        if (kind := next(like, None)) is None:
            kinds.append(kind := {})
        kind[name] = layer
    return kinds


def _plan(
    config: VllmConfig, kinds: list[Layers], recent: int
) -> tuple[PoolPlan, list[KVCacheGroup]]:
    def resized(layer: KVCacheLayerConfig) -> KVCacheLayerConfig:
        if layer.manager_cls is not RecentManager:
            return layer
        return replace(layer, spec=replace(layer.spec, block_size=recent))

    listed = [[(name, resized(layer)) for name, layer in kind.items()] for kind in kinds]
    # Layers go to the groups round-robin, so sorting them by page size balances the groups. With
    # pipeline parallelism they stay in order, which balances the groups within each stage.
    if config.parallel_config.pipeline_parallel_size == 1:
        for kind in listed:
            kind.sort(key=lambda item: item[1].spec.page_size_bytes)
    pool = plan_pool(
        [
            LayerKind(
                [layer.spec.page_size_bytes for _, layer in kind],
                KVCacheGroup.from_layers(dict(kind)).max_allocated_blocks_per_request(config),
            )
            for kind in listed
        ]
    )
    return pool, [
        KVCacheGroup.from_layers(dict(kind[i::count]))
        for kind, count in zip(listed, pool.groups, strict=True)
        for i in range(count)
    ]


def uncompressed_bytes(config: VllmConfig, layers: Layers) -> int:
    """Returns what the longest request would take in the model's dtype, with no padding."""

    def uncompressed(layer: KVCacheLayerConfig) -> KVCacheLayerConfig:
        if not isinstance(layer.spec, AttentionSpec):
            return layer
        spec = replace(
            layer.spec,
            block_size=CacheConfig.DEFAULT_BLOCK_SIZE,
            dtype=config.model_config.dtype,
            kv_quant_mode=KVQuantMode.NONE,
            state_content_bytes=None,
        )
        return replace(layer, spec=spec)

    own = (layer for name, layer in layers.items() if not name.endswith(COMPANION_SUFFIXES))
    return sum(uncompressed(layer).max_memory_usage_bytes(config) for layer in own)


def _report(config: VllmConfig, gain: float) -> None:
    model, options = config.model_config, read_options(config)
    found = (
        f"{options.preset.name} in mode {options.mode} holds {gain:.2f} times the tokens of "
        f"{str(model.dtype).removeprefix('torch.')}, in requests of {model.max_model_len:,} tokens"
    )
    if gain <= 1 and options.mode == "hybrid":
        raise UsageError(
            f"TurboQuant would save nothing: {found}. Raise --max-model-len, or lower window, "
            "sinks or the number of skipped layers, or use another --kv-cache-dtype."
        )
    logger.info_once("TurboQuant %s", found)
