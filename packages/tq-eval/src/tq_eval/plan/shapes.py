"""What each layer keeps, from a transformers config."""

from typing import Any, NamedTuple

from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin

from tq_cache.hf.layers import is_recurrent
from tq_eval.errors import UserError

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
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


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


def check_divisible(count: int, gpus: int, what: str) -> None:
    if count % gpus:
        raise UserError(
            f"vLLM cannot split {count} {what} over {gpus} GPUs; choose another "
            "--tensor-parallel-size"
        )


def cache_shapes(config: Any, gpus: int = 1) -> Shapes:
    """Raises `UserError` for a model that is not supported, or that `gpus` cannot share."""
    text = config.get_text_config()
    others = set(getattr(text, "layer_types", None) or ()) - _KNOWN_TYPES
    if others or config.is_encoder_decoder or hasattr(text, "index_topk"):
        raise UserError(f"TurboQuant does not support the attention of {config.model_type} models")
    shapes, per_layer = Shapes([], []), getattr(text, "per_layer_config", None)
    for number, layer in enumerate(DynamicCache(config=text).layers):
        own = per_layer[number] if per_layer else text
        if isinstance(width := _first(own, "intermediate_size"), int) and not _first(
            own, *_EXPERTS
        ):
            check_divisible(width, gpus, "MLP channels")
        if is_recurrent(layer) and text.layer_types[number] not in ("moe", "mlp"):
            shapes.recurrent.append(_recurrence(own, gpus))
        if isinstance(layer, CacheLayerMixin):
            found = _attention(own, getattr(layer, "sliding_window", None))
            check_divisible(own.num_attention_heads, gpus, "attention heads")
            # With more GPUs than KV heads, each head is copied to an equal number of them.
            if gpus % found.heads:
                check_divisible(found.heads, gpus, "KV heads")
            shapes.attention.append(found._replace(heads=max(1, found.heads // gpus)))
    if not shapes.attention:
        raise UserError(f"{config.model_type} models have no KV cache to compress")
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


def _recurrence(c: Any, gpus: int) -> Recurrence:
    if hasattr(c, "conv_L_cache"):
        check_divisible(c.hidden_size, gpus, "convolution channels")
        return Recurrence((c.conv_L_cache - 1) * c.hidden_size // gpus * ELEMENT_BYTES, 2)
    if heads := _first(c, "linear_num_value_heads"):
        groups, size = c.linear_num_key_heads, c.linear_key_head_dim
        values, taps = heads * c.linear_value_head_dim, c.linear_conv_kernel_dim
    elif heads := _first(c, "mamba_n_heads", "mamba_num_heads"):
        groups, size = (
            _first(c, "mamba_n_groups", "n_groups"),
            _first(c, "mamba_d_state", "ssm_state_size"),
        )
        values = heads * _first(c, "mamba_d_head", "mamba_head_dim")
        taps = _first(c, "mamba_d_conv", "conv_kernel")
        # vLLM copies a single group to every GPU.
        groups = gpus if groups == 1 else groups
    else:
        raise UserError(f"the size of the recurrent state of {c.model_type} models is not known")
    check_divisible(heads, gpus, "recurrent heads")
    check_divisible(groups, gpus, "groups of recurrent heads")
    channels = values + 2 * groups * size
    wide = _first(c, "mamba_ssm_dtype", "mamba_ssm_cache_dtype") == "float32"
    elements = (taps - 1) * channels + (1 + wide) * values * size
    return Recurrence(elements // gpus * ELEMENT_BYTES, 3)
