"""Installs TurboQuant in vLLM: it registers the presets as cache dtypes, and hooks the platform.

A cache dtype cannot choose its backend, its block size or its planner, nor adjust the rest of the
configuration. The platform does all that. Each hook below gets the platform's own method as
`original`, and only delegates to it for any other dtype.

vLLM imports this module before its configuration classes exist, so the hooks import what they need.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config.cache import register_kv_cache_dtype
from vllm.v1.kv_cache_interface import KVQuantMode

from tq_cache import PRESETS
from tq_vllm import host
from tq_vllm.options import preset_name


@dataclass(frozen=True)
class _CacheDtype:
    name: str

    def torch_dtype(self) -> torch.dtype:
        return torch.uint8

    def quant_mode(self) -> KVQuantMode:
        return KVQuantMode.CUSTOM


@functools.cache
def install() -> None:
    for name in PRESETS:
        register_kv_cache_dtype(name)(functools.partial(_CacheDtype, name))
    host.wrap_platform(
        check_and_update_config=_check_and_update_config,
        get_attn_backend_cls=_get_attn_backend_cls,
        update_block_size_for_backend=_update_block_size_for_backend,
        get_kv_cache_config_builder_cls=_get_kv_cache_config_builder_cls,
    )


def _check_and_update_config(original: Callable[..., None], vllm_config: Any) -> None:
    original(vllm_config)
    if preset_name(vllm_config):
        from tq_vllm.configure import configure

        configure(vllm_config)


def _get_attn_backend_cls(
    original: Callable[..., str],
    selected_backend: Any,
    attn_selector_config: Any,
    num_heads: int | None = None,
) -> str:
    if attn_selector_config.kv_cache_dtype in PRESETS:
        from tq_vllm.score.backend import select_backend

        return select_backend(attn_selector_config)
    return original(
        selected_backend, attn_selector_config=attn_selector_config, num_heads=num_heads
    )


def _update_block_size_for_backend(original: Callable[..., None], vllm_config: Any) -> None:
    """With a preset, the worker has chosen the block size already."""
    if not preset_name(vllm_config):
        original(vllm_config)


def _get_kv_cache_config_builder_cls(original: Callable[..., str], vllm_config: Any) -> str:
    if not preset_name(vllm_config):
        return original(vllm_config)
    from tq_vllm import reloading
    from tq_vllm.store import hits

    # The engine core plans its cache before it builds its scheduler, in the same process.
    host.wrap_engine_core(hits.init_scheduler, reloading.collective_rpc)
    return "tq_vllm.store.planner.KVCachePlanner"
