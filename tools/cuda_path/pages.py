"""A negative control for any engine that runs in this process: ruin the compressed pages."""

from typing import Any

import torch


@torch.inference_mode()
def zero_running_pages(llm: Any) -> None:
    """Zero every running request's compressed pages, and leave its exact tokens intact.

    All KV cache groups share one pool, so only the blocks of the pages' own groups are touched.
    """
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    for request in scheduler.running:
        block_ids = scheduler.kv_cache_manager.get_block_ids(request.request_id)
        for group, blocks in zip(scheduler.kv_cache_config.kv_cache_groups, block_ids, strict=True):
            for name in group.layer_names:
                if getattr(layers[name], "kv_cache_dtype", "").startswith("tq"):
                    layers[name].kv_cache[blocks] = 0
