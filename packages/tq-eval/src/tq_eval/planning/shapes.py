"""What each layer keeps, and what the weights take, from a transformers config."""

import math
from typing import Any, NamedTuple

import torch
from transformers import AutoModel, DynamicCache
from transformers.cache_utils import CacheLayerMixin

from tq_cache.hf.layers import is_recurrent

ELEMENT_BYTES = 2

_KNOWN_TYPES = {
    "full_attention",
    "sliding_attention",
    "linear_attention",
    "conv",
    "hybrid",
    "moe",
    "mlp",
}
_WEIGHT_BITS = {"fp8": 8, "mxfp4": 4.25}


class Attention(NamedTuple):
    """With `latent`, as in MLA, `key_dim` is the RoPE key's and `value_dim` the latent's."""

    heads: int
    key_dim: int
    value_dim: int
    window: int | None
    latent: bool = False

    @property
    def elements(self) -> int:
        return self.heads * (self.key_dim + self.value_dim)


class Recurrence(NamedTuple):
    state_bytes: int
    copies: int
    """Under prefix caching a request holds two states, and a third if its layer checkpoints."""


class Shapes(NamedTuple):
    """One GPU's share of the layers that have a cache of their own."""

    attention: list[Attention]
    recurrent: list[Recurrence]


def cache_shapes(config: Any, gpus: int = 1) -> Shapes:
    text = config.get_text_config()
    others = set(getattr(text, "layer_types", None) or ()) - _KNOWN_TYPES
    if others or config.is_encoder_decoder or hasattr(text, "index_topk"):
        raise ValueError(f"TurboQuant does not support the attention of {config.model_type} models")
    shapes, per_layer = Shapes([], []), getattr(text, "per_layer_config", None)
    for number, layer in enumerate(DynamicCache(config=text).layers):
        own = per_layer[number] if per_layer else text
        if is_recurrent(layer) and text.layer_types[number] not in ("moe", "mlp"):
            state_bytes, copies = _recurrence(own)
            shapes.recurrent.append(Recurrence(state_bytes // gpus, copies))
        if isinstance(layer, CacheLayerMixin):
            found = _attention(own, getattr(layer, "sliding_window", None))
            shapes.attention.append(found._replace(heads=max(1, found.heads // gpus)))
    if not shapes.attention:
        raise ValueError(f"{config.model_type} models have no KV cache to compress")
    return shapes


def _first(config: Any, *names: str) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _attention(config: Any, window: int | None) -> Attention:
    if latent := _first(config, "kv_lora_rank"):
        return Attention(1, config.qk_rope_head_dim, latent, window, latent=True)
    heads = _first(config, "num_key_value_heads", "num_kv_heads", "num_attention_heads")
    if _first(config, "multi_query") and not _first(config, "new_decoder_architecture"):
        heads = 1
    dim = _first(config, "head_dim") or config.hidden_size // config.num_attention_heads
    return Attention(heads, dim, _first(config, "v_head_dim") or dim, window)


def _recurrence(c: Any) -> Recurrence:
    if hasattr(c, "conv_L_cache"):
        return Recurrence((c.conv_L_cache - 1) * c.hidden_size * ELEMENT_BYTES, 2)
    if hasattr(c, "linear_num_value_heads"):
        values = c.linear_num_value_heads * c.linear_value_head_dim
        channels = values + 2 * c.linear_num_key_heads * c.linear_key_head_dim
        taps, state = c.linear_conv_kernel_dim, values * c.linear_key_head_dim
    elif heads := _first(c, "mamba_n_heads", "mamba_num_heads"):
        values = heads * _first(c, "mamba_d_head", "mamba_head_dim")
        size = _first(c, "mamba_d_state", "ssm_state_size")
        channels = values + 2 * _first(c, "mamba_n_groups", "n_groups") * size
        taps, state = _first(c, "mamba_d_conv", "conv_kernel"), values * size
    else:
        raise ValueError(f"the size of the recurrent state of {c.model_type} models is not known")
    wide = _first(c, "mamba_ssm_dtype", "mamba_ssm_cache_dtype") == "float32"
    return Recurrence(((taps - 1) * channels + (1 + wide) * state) * ELEMENT_BYTES, 3)


def weight_bytes(config: Any) -> int:
    """An estimate, which takes every matrix of a quantized model's layers to be quantized."""
    unknown = "the size of this model's weights is not known; give --reserved"
    bits: float = 8 * ELEMENT_BYTES
    if quantization := getattr(config, "quantization_config", None):
        bits = quantization.get("bits") or _WEIGHT_BITS.get(quantization.get("quant_method"), 0)
        if not bits:
            raise ValueError(unknown)
    try:
        with torch.device("meta"):
            model = AutoModel.from_config(config, trust_remote_code=False)
    except (ImportError, ValueError) as error:
        raise ValueError(unknown) from error
    embedding = model.get_input_embeddings().weight.numel()
    rest = sum(weight.numel() for weight in model.parameters()) - embedding
    copies = 1 if getattr(config, "tie_word_embeddings", False) else 2
    return math.ceil(rest * bits / 8) + copies * embedding * ELEMENT_BYTES
