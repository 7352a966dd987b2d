"""Every patch that the plugin makes to vLLM, and every private name of vLLM's that it uses.

Each stands where vLLM has no extension point, and `test_host.py` fails when vLLM changes one. This
module imports nothing from the plugin. vLLM imports it before its configuration classes exist, so
most functions import what they patch.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from vllm.platforms import current_platform

from tq_cache import PRESETS

Wrapper = Callable[..., Any]
"""Runs in place of a method, and gets the original before the method's own arguments."""

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], None]
"""Takes a step's queries, keys, values and output, each `[tokens, heads, dim]`."""


def _wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Replaces a method of a class, or of one object."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method)


@contextlib.contextmanager
def _restoring(owner: Any, name: str) -> Iterator[None]:
    """On leaving, `owner` has its own attribute `name` again, or none if it had none."""
    absent = object()
    before = vars(owner).get(name, absent)
    try:
        yield
    finally:
        if before is absent:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def wrap_platform(**wrappers: Wrapper) -> None:
    """Wraps the methods of the current platform that the keywords name."""
    for name, wrapper in wrappers.items():
        _wrap(current_platform, name, wrapper)


@functools.cache
def wrap_engine_core(init_scheduler: Wrapper, collective_rpc: Wrapper) -> None:
    """A plugin has no other way to reach the scheduler, or to learn of a weight reload."""
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore

    _wrap(Scheduler, "__init__", init_scheduler)
    _wrap(EngineCore, "collective_rpc", collective_rpc)


def wrap_prefix_lookups(scheduler: Any, in_block_pool: Wrapper, offloaded: Wrapper) -> None:
    """Wraps the calls by which a scheduler finds the length of a request's prefix hit."""
    _wrap(scheduler.kv_cache_manager, "get_computed_blocks", in_block_pool)
    _wrap(scheduler.kv_cache_manager, "get_computed_blocks_for_connector", in_block_pool)
    if scheduler.connector is not None:
        _wrap(scheduler.connector.connector_scheduler, "get_num_new_matched_tokens", offloaded)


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
    """Meanwhile, attention layers with these numbers are built with a cache of `dtype`."""
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.models.utils import extract_layer_index

    def build(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        shared: Any = call.arguments.get("cache_config")
        is_compressed = getattr(shared, "cache_dtype", None) in PRESETS
        if is_compressed and extract_layer_index(call.arguments["prefix"]) in numbers:
            own = call.arguments["cache_config"] = copy.copy(shared)
            own.cache_dtype, own.kv_cache_dtype_skip_layers = dtype, []
        original(*call.args, **call.kwargs)

    with _restoring(Attention, "__init__"):
        _wrap(Attention, "__init__", build)
        yield


def set_cache_config(module: Any, cache_config: Any) -> None:
    """Makes an attention layer ask for this cache. A backend is not told which layer is asking."""
    module.get_kv_cache_config = lambda vllm_config: cache_config


def add_layer(config: Any, name: str, layer: Any) -> None:
    """Lists a layer that is no part of the model, so that vLLM gives it a cache and metadata."""
    config.compilation_config.static_forward_context[name] = layer


def observe_attention(module: Any, observer: Attend) -> None:
    """From now on, `observer` runs after the layer's own backend, whichever that is."""
    _wrap(*_attention_method(module), functools.partial(_intercept, module, observer, True))


@contextlib.contextmanager
def replace_attention(module: Any, attend: Attend) -> Iterator[None]:
    """Meanwhile, `attend` runs instead of the layer's backend, on queries that are unquantized."""
    owner, name = _attention_method(module)
    quantizer = getattr(module, "query_quant", None)
    with _restoring(owner, name):
        _wrap(owner, name, functools.partial(_intercept, module, attend, False))
        module.query_quant = None
        try:
            yield
        finally:
            module.query_quant = quantizer


def _is_mla(module: Any) -> bool:
    return hasattr(module, "kv_lora_rank")


def _attention_method(module: Any) -> tuple[Any, str]:
    """Returns the owner and the name of the one call that sees all of a step's tokens."""
    return (module, "forward_impl") if _is_mla(module) else (module.impl, "forward")


def _intercept(
    module: Any,
    attend: Attend,
    runs_backend: bool,
    original: Callable[..., Any],
    /,
    *args: Any,
    output: torch.Tensor,
    **kwargs: Any,
) -> None:
    if runs_backend:
        original(*args, output=output, **kwargs)
    if _is_mla(module):
        query, latent, rope_key, *_ = args
        attend(*mla_tensors(query, latent, rope_key, output))
    else:
        _, query, key, value, *_ = args
        attend(query, key, value, output)


def mla_tensors(
    query: torch.Tensor, latent: torch.Tensor, rope_key: torch.Tensor, output: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the query, key, value and output of an MLA layer, each `[tokens, heads, dim]`.

    The one key is the latent and then the RoPE key, and the value is the latent. The query and the
    output are not absorbed.
    """
    key = torch.cat([latent[:, None], rope_key], -1)
    return query, key, key[..., : latent.shape[-1]], output.unflatten(1, (query.shape[1], -1))


def absorb_query(module: Any, query: torch.Tensor) -> torch.Tensor:
    """Maps an MLA layer's leading queries to the latent and the RoPE key, LoRA included."""
    return torch.cat(module._prepare_mqa_query(query, qrep_decode=False), -1)


def expand_output(module: Any, latents: torch.Tensor, output: torch.Tensor) -> None:
    """Maps attention's result over the latents to the output of an MLA layer, LoRA included."""
    module._v_up_proj(latents, out=output)


def drop_mla_workspace(module: Any) -> None:
    """Keeps an MLA layer from reserving memory for the chunked prefill of vLLM's own backends."""
    module._chunked_prefill_workspace_size = 0


@contextlib.contextmanager
def lend_recurrent_state(layer: Any, state: torch.Tensor) -> Iterator[None]:
    """Meanwhile, a recurrent layer keeps its state in `state`, and its cache stays untouched."""
    with _restoring(layer, "kv_cache"):
        layer.bind_kv_cache(state)
        yield


@contextlib.contextmanager
def without_model_config(vllm_config: Any) -> Iterator[None]:
    """Meanwhile, the configuration has no model, so a platform applies no model's restrictions."""
    with _restoring(vllm_config, "model_config"):
        vllm_config.model_config = None
        yield


def supply_cpu_operators() -> None:
    """Supplies two operators that only CPU builds of vLLM have: NUMA binding, and top-k/top-p."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    operators: Any = torch.ops._C
    operators.init_cpu_memory_env = lambda nodes: None
    operators.cpu_topk_topp_exact = apply_top_k_top_p_pytorch
