"""After a weight reload, the engine core discards every page written with the old codecs.

A worker cannot reach the scheduler, so the engine core asks the workers after each
`collective_rpc`. That also catches a reload made by a callable or by a worker extension.
"""

from collections.abc import Callable
from typing import Any

from tq_vllm.options import preset_name


def collective_rpc(
    original: Callable[..., Any],
    core: Any,
    method: str | Callable[..., Any],
    timeout: float | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Wraps `EngineCore.collective_rpc`, which is `original`."""
    if not preset_name(core.vllm_config):
        return original(core, method, timeout, *args, **kwargs)
    if method == "reload_weights":
        # If the cache cannot be cleared now, this raises while the old weights still serve.
        _clear_cache(core)
    try:
        return original(core, method, timeout, *args, **kwargs)
    finally:
        if any(original(core, "turboquant_has_stale_pages", timeout)):
            _clear_cache(core)
            original(core, "turboquant_pages_were_cleared", timeout)


def _clear_cache(core: Any) -> None:
    """Running requests are preempted, and compute their tokens again when they resume."""
    if not core.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
        raise RuntimeError(
            "The offloaded KV cache could not be cleared for the new weights. "
            "Pause generation, and call reload_weights again."
        )
