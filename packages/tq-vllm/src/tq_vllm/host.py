"""Registration, and the two places where vLLM has no extension point and we wrap it instead.

A cache dtype can neither choose its attention backend nor adjust the configuration. The platform
does both, so its two methods are wrapped. For other dtypes the wrappers only delegate.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config.cache import register_kv_cache_dtype
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVQuantMode

from tq_cache import PRESETS


@dataclass(frozen=True)
class _Dtype:
    name: str

    def torch_dtype(self) -> torch.dtype:
        return torch.uint8

    def quant_mode(self) -> KVQuantMode:
        return KVQuantMode.CUSTOM


@functools.cache
def install() -> None:
    for name in PRESETS:
        register_kv_cache_dtype(name)(functools.partial(_Dtype, name))
    usual_update = current_platform.check_and_update_config
    usual_backend = current_platform.get_attn_backend_cls

    def check_and_update_config(vllm_config: Any) -> None:
        usual_update(vllm_config)
        if vllm_config.cache_config.cache_dtype in PRESETS:
            from tq_vllm.config import configure

            configure(vllm_config)

    def get_attn_backend_cls(
        selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.kv_cache_dtype in PRESETS:
            from tq_vllm.config import select_backend

            return select_backend(attn_selector_config)
        return usual_backend(
            selected_backend, attn_selector_config=attn_selector_config, num_heads=num_heads
        )

    current_platform.check_and_update_config = check_and_update_config
    current_platform.get_attn_backend_cls = get_attn_backend_cls
