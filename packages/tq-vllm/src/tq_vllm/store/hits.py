"""Ends every prefix hit at least a window before the end of the request.

Only pages and sinks are cached. The tokens after a hit are computed again, so they refill the exact
window before a token is sampled. That holds for hits in the block pool and in offloaded memory.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm.utils.math_utils import round_down

from tq_vllm import host
from tq_vllm.options import preset_name, read_options


def init_scheduler(
    original: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any
) -> None:
    """Wraps `Scheduler.__init__`, which is `original`."""
    original(scheduler, *args, **kwargs)
    if not preset_name(scheduler.vllm_config):
        return
    window = read_options(scheduler.vllm_config).preset.window
    is_hybrid = scheduler.kv_cache_manager.kv_cache_config.has_mamba_layers
    host.wrap_prefix_lookups(
        scheduler,
        in_block_pool=functools.partial(_local_hit, window, scheduler.block_size, is_hybrid),
        offloaded=functools.partial(_offloaded_hit, window, scheduler.block_size),
    )


def _hit_limit(num_tokens: int, window: int, block_size: int) -> int:
    """Returns the last block boundary that leaves a window of the request to be computed."""
    return round_down(max(0, num_tokens - window), block_size)


def _local_hit(
    window: int,
    block_size: int,
    is_hybrid: bool,
    original: Callable[..., tuple[Any, ...]],
    request: Any,
    max_cache_hit_length: int | None = None,
) -> tuple[Any, ...]:
    limit = _hit_limit(request.num_tokens, window, block_size)
    if max_cache_hit_length is not None:
        limit = min(limit, max_cache_hit_length)
    blocks, num_hit_tokens, shared_prefix_boundary, *rest = original(request, limit)
    if is_hybrid and not shared_prefix_boundary:
        # vLLM keeps the recurrent state at a prompt's last block boundary. If that lies within the
        # window, a repeat of the prompt cannot use it. vLLM also keeps the state at the boundary
        # of a shared prefix, so the last usable boundary is declared to be one.
        usable = _hit_limit(request.num_prompt_tokens, window, block_size)
        last = round_down(request.num_prompt_tokens - 1, block_size)
        if num_hit_tokens < usable < last:
            shared_prefix_boundary = usable
    return blocks, num_hit_tokens, shared_prefix_boundary, *rest


def _offloaded_hit(
    window: int,
    block_size: int,
    original: Callable[..., tuple[int | None, bool]],
    request: Any,
    num_computed_tokens: int,
    max_num_new_tokens: int | None = None,
) -> tuple[int | None, bool]:
    limit = max(0, _hit_limit(request.num_tokens, window, block_size) - num_computed_tokens)
    if max_num_new_tokens is not None:
        limit = min(limit, max_num_new_tokens)
    return original(request, num_computed_tokens, limit)
