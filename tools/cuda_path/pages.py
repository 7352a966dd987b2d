"""Finds and ruins the compressed pages of an engine in this process, for negative controls."""

from collections.abc import Iterator
from typing import Any

import torch


def running_pages(llm: Any) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """For each running request and compressed layer: the layer's cache, and the request's blocks.

    All KV cache groups share one pool, so other blocks of that cache may hold exact tokens.
    """
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    for request in scheduler.running:
        block_ids = scheduler.kv_cache_manager.get_block_ids(request.request_id)
        for group, blocks in zip(scheduler.kv_cache_config.kv_cache_groups, block_ids, strict=True):
            for name in group.layer_names:
                if getattr(layers[name], "kv_cache_dtype", "").startswith("tq"):
                    yield layers[name].kv_cache, blocks


@torch.inference_mode()
def zero_running_pages(llm: Any) -> None:
    """Zero every running request's compressed pages, and leave its exact tokens intact."""
    for cache, blocks in running_pages(llm):
        cache[blocks] = 0
