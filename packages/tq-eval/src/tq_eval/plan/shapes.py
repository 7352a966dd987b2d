"""Reads from a transformers config what each layer keeps in its cache."""

from typing import Any, NamedTuple

from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin

from tq_cache.hf.layers import is_recurrent
from tq_cache.layer import RECURRENT_TYPES, LayerShape, unsupported_layer_types
from tq_eval.errors import UserError

ELEMENT_BYTES = 2

_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


class Recurrence(NamedTuple):
    state_bytes: int
    copies: int
    """Under prefix caching a request holds two states, and a third if its layer checkpoints."""


class ModelShapes(NamedTuple):
    """One GPU's share of the layers that have a cache of their own."""

    attention: list[LayerShape]
    recurrent: list[Recurrence]


def check_divisible(count: int, gpus: int, what: str) -> None:
    if count % gpus:
        raise UserError(
            f"vLLM cannot split {count} {what} over {gpus} GPUs; choose another "
            "--tensor-parallel-size"
        )


def cache_shapes(config: Any, gpus: int = 1) -> ModelShapes:
    """Raises `UserError` for a model that is not supported, or that `gpus` cannot share."""
    text = config.get_text_config()
    if unsupported_layer_types(text) or config.is_encoder_decoder or hasattr(text, "index_topk"):
        raise UserError(f"TurboQuant does not support the attention of {config.model_type} models")
    shapes, per_layer = ModelShapes([], []), getattr(text, "per_layer_config", None)
    for number, layer in enumerate(DynamicCache(config=text).layers):
        own = per_layer[number] if per_layer else text
        mlp_width = _first(own, "intermediate_size")
        if isinstance(mlp_width, int) and not _first(own, *_EXPERTS):
            check_divisible(mlp_width, gpus, "MLP channels")
        if is_recurrent(layer) and text.layer_types[number] in RECURRENT_TYPES:
            shapes.recurrent.append(_recurrence(own, gpus))
        if isinstance(layer, CacheLayerMixin):
            whole = _attention(own, getattr(layer, "sliding_window", None))
            shapes.attention.append(_shard(whole, gpus))
    if not shapes.attention:
        raise UserError(f"{config.model_type} models have no KV cache to compress")
    return shapes


def _first(config: Any, *names: str) -> Any:
    """Returns the first of the named settings that is set, or None."""
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _attention(config: Any, window: int | None) -> LayerShape:
    num_heads = config.num_attention_heads
    if latent_dim := _first(config, "kv_lora_rank"):
        rope_dim = config.qk_rope_head_dim
        expanded_dims = config.qk_nope_head_dim + rope_dim, config.v_head_dim
        return LayerShape(num_heads, 1, latent_dim + rope_dim, latent_dim, window, expanded_dims)
    num_kv_heads = _first(config, "num_key_value_heads", "num_kv_heads", "num_attention_heads")
    if _first(config, "multi_query") and not _first(config, "new_decoder_architecture"):
        num_kv_heads = 1
    key_dim = _first(config, "head_dim") or config.hidden_size // num_heads
    value_dim = _first(config, "v_head_dim") or key_dim
    return LayerShape(num_heads, num_kv_heads, key_dim, value_dim, window)


def _shard(shape: LayerShape, gpus: int) -> LayerShape:
    check_divisible(shape.num_heads, gpus, "attention heads")
    # With more GPUs than KV heads, each head is copied to an equal number of them.
    if gpus % shape.num_kv_heads:
        check_divisible(shape.num_kv_heads, gpus, "KV heads")
    return shape._replace(
        num_heads=shape.num_heads // gpus, num_kv_heads=max(1, shape.num_kv_heads // gpus)
    )


def _recurrence(config: Any, gpus: int) -> Recurrence:
    if hasattr(config, "conv_L_cache"):
        check_divisible(config.hidden_size, gpus, "convolution channels")
        elements = (config.conv_L_cache - 1) * config.hidden_size
        return Recurrence(elements // gpus * ELEMENT_BYTES, copies=2)
    if heads := _first(config, "linear_num_value_heads"):
        groups, state_size = config.linear_num_key_heads, config.linear_key_head_dim
        values, taps = heads * config.linear_value_head_dim, config.linear_conv_kernel_dim
    elif heads := _first(config, "mamba_n_heads", "mamba_num_heads"):
        groups = _first(config, "mamba_n_groups", "n_groups")
        state_size = _first(config, "mamba_d_state", "ssm_state_size")
        values = heads * _first(config, "mamba_d_head", "mamba_head_dim")
        taps = _first(config, "mamba_d_conv", "conv_kernel")
        # vLLM copies a single group to every GPU.
        groups = gpus if groups == 1 else groups
    else:
        raise UserError(
            f"the size of the recurrent state of {config.model_type} models is not known"
        )
    check_divisible(heads, gpus, "recurrent heads")
    check_divisible(groups, gpus, "groups of recurrent heads")
    convolution_bytes = (taps - 1) * (values + 2 * groups * state_size) * ELEMENT_BYTES
    is_float32 = _first(config, "mamba_ssm_dtype", "mamba_ssm_cache_dtype") == "float32"
    state_bytes = values * state_size * (4 if is_float32 else ELEMENT_BYTES)
    return Recurrence((convolution_bytes + state_bytes) // gpus, copies=3)
