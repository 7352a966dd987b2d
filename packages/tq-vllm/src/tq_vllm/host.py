"""Where vLLM has no extension point: every method that we wrap, and every private name we use.

A cache dtype cannot choose its backend, its block size or its planner, nor adjust the rest of the
configuration. The platform does all that, so four of its methods are wrapped. For other dtypes the
wrappers only delegate. Nor can it bound prefix hits or learn of a weight reload, so one method of
the scheduler and one of the engine core are wrapped too.

This module is imported before vLLM's configuration classes exist.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config.cache import register_kv_cache_dtype
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVQuantMode

from tq_cache import PRESETS

SHADOW_KEY = "turboquant_shadow"
"""In `capture_only` the dtype is vLLM's own, and `additional_config` keeps the preset here."""

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], None]
"""Takes a step's queries, keys, values and output, each `[tokens, heads, dim]`."""


@dataclass(frozen=True)
class _Dtype:
    name: str

    def torch_dtype(self) -> torch.dtype:
        return torch.uint8

    def quant_mode(self) -> KVQuantMode:
        return KVQuantMode.CUSTOM


def preset_name(config: Any) -> str | None:
    """The preset that this engine runs or tries, if any."""
    if config.cache_config.cache_dtype in PRESETS:
        return config.cache_config.cache_dtype
    extra = config.additional_config
    return extra.get(SHADOW_KEY) if isinstance(extra, dict) else None


@functools.cache
def install() -> None:
    for name in PRESETS:
        register_kv_cache_dtype(name)(functools.partial(_Dtype, name))
    usual_update = current_platform.check_and_update_config
    usual_backend = current_platform.get_attn_backend_cls
    usual_block_size = current_platform.update_block_size_for_backend
    usual_planner = current_platform.get_kv_cache_config_builder_cls

    def check_and_update_config(vllm_config: Any) -> None:
        usual_update(vllm_config)
        if preset_name(vllm_config):
            from tq_vllm.config import configure

            configure(vllm_config)

    def get_attn_backend_cls(
        selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.kv_cache_dtype in PRESETS:
            from tq_vllm.backend import select_backend

            return select_backend(attn_selector_config)
        return usual_backend(
            selected_backend, attn_selector_config=attn_selector_config, num_heads=num_heads
        )

    def update_block_size_for_backend(vllm_config: Any) -> None:
        if not preset_name(vllm_config):
            usual_block_size(vllm_config)

    def get_kv_cache_config_builder_cls(vllm_config: Any) -> str:
        if not preset_name(vllm_config):
            return usual_planner(vllm_config)
        # The engine core plans its cache before it builds its scheduler, in the same process.
        _wrap_engine_core()
        return "tq_vllm.planner.Planner"

    current_platform.check_and_update_config = check_and_update_config
    current_platform.get_attn_backend_cls = get_attn_backend_cls
    current_platform.update_block_size_for_backend = update_block_size_for_backend
    current_platform.get_kv_cache_config_builder_cls = get_kv_cache_config_builder_cls


@functools.cache
def _wrap_engine_core() -> None:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore

    from tq_vllm import hits, reloading

    _wrap(Scheduler, "__init__", hits.init_scheduler)
    _wrap(EngineCore, "collective_rpc", reloading.collective_rpc)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a method with `wrapper`, which gets the original as its first argument."""
    usual = getattr(owner, name)

    @functools.wraps(usual)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(usual, *args, **kwargs)

    setattr(owner, name, method)


def memory_for_weight_update(worker: Any) -> contextlib.AbstractContextManager[None]:
    """Lifts vLLM's cap on torch's memory, and lends out the KV cache's if a pause emptied it."""
    from vllm.v1.worker.extensible_kv_cache import kv_cache_lent_for_weight_update

    return kv_cache_lent_for_weight_update(
        worker.model_runner.extensible_kv_cache,
        worker.get_model(),
        reclaimable=worker._kv_cache_reclaimable,
        fail_if_short=False,
    )


@contextlib.contextmanager
def cache_dtype_for(numbers: Collection[int], dtype: str) -> Iterator[None]:
    """Attention layers built meanwhile with these numbers get `dtype`, not a skipped layer's."""
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.models.utils import extract_layer_index

    usual = Attention.__init__

    @functools.wraps(usual)
    def build(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(usual).bind(*args, **kwargs)
        shared: Any = call.arguments.get("cache_config")
        ours = getattr(shared, "cache_dtype", None) in PRESETS
        if ours and extract_layer_index(call.arguments["prefix"]) in numbers:
            own = call.arguments["cache_config"] = copy.copy(shared)
            own.cache_dtype, own.kv_cache_dtype_skip_layers = dtype, []
        usual(*call.args, **call.kwargs)

    Attention.__init__ = build
    try:
        yield
    finally:
        Attention.__init__ = usual


def route(layer: Any, attend: Attend, observe: bool = False) -> Callable[[], None]:
    """Have `attend` run instead of an attention layer's backend, or with `observe` after it.

    Returns a function that undoes it. MLA's key is the latent and then the RoPE key, its value is
    the latent, and its query and output are not absorbed.
    """
    latent = hasattr(layer, "kv_lora_rank")
    owner, name = (layer, "forward_impl") if latent else (layer.impl, "forward")
    usual = getattr(owner, name)

    def plain(*args: Any, output: torch.Tensor, **kwargs: Any) -> None:
        if observe:
            usual(*args, output=output, **kwargs)
        _, query, key, value, *_ = args
        attend(query, key, value, output)

    def mla(*args: Any, output: torch.Tensor, **kwargs: Any) -> None:
        if observe:
            usual(*args, output=output, **kwargs)
        query, compressed, rope_key, *_ = args
        key = torch.cat([compressed[:, None], rope_key], -1)
        attend(
            query, key, key[..., : layer.kv_lora_rank], output.unflatten(1, (query.shape[1], -1))
        )

    if name in vars(owner):
        undo = functools.partial(setattr, owner, name, usual)
    else:
        undo = functools.partial(delattr, owner, name)
    setattr(owner, name, mla if latent else plain)
    return undo


def set_cache_config(layer: Any, cache_config: Any) -> None:
    """A backend may adjust a spec, but is not told the layer, so the layer answers for itself."""
    layer.get_kv_cache_config = lambda vllm_config: cache_config


def absorb_query(layer: Any, query: torch.Tensor) -> torch.Tensor:
    """An MLA layer's leading queries as they meet the latent and the RoPE key, LoRA included."""
    return torch.cat(layer._prepare_mqa_query(query, qrep_decode=False), -1)


def expand_output(layer: Any, latents: torch.Tensor, output: torch.Tensor) -> None:
    layer._v_up_proj(latents, out=output)


def supply_cpu_operators() -> None:
    """Binding memory to a NUMA node, and top-k and top-p: only CPU builds of vLLM have them."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    operators: Any = torch.ops._C
    operators.init_cpu_memory_env = lambda nodes: None
    operators.cpu_topk_topp_exact = apply_top_k_top_p_pytorch
