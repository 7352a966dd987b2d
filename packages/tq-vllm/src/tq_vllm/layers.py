"""Finds the model's attention layers, and hides how MHA, GQA, MLA and shared caches differ."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import AttentionType

from tq_cache import PRESETS
from tq_cache.layer import LayerShape, LayerSpec
from tq_cache.score.prefill import Pair
from tq_kernels import Scoring
from tq_vllm import host
from tq_vllm.checks import unsupported

_BACKENDS = "tq_vllm.score.backend"


@dataclass(eq=False)
class VllmLayer(LayerSpec):
    """One attention layer of the target model. `module` is vLLM's."""

    module: Any
    scoring: Scoring
    shared_kv: dict[int, Pair] | None = None
    """Layers that share a cache share this too. It holds the owner's keys and values of a step."""

    @property
    def name(self) -> str:
        return self.module.layer_name

    def resolve_shared_kv(self, key: torch.Tensor, value: torch.Tensor) -> Pair:
        """Returns the step's keys and values that the layer reads, which may be its source's."""
        if self.shared_kv is None:
            return key, value
        if not self.owns_cache:
            return self.shared_kv[self.source]
        # A compiled model reuses these buffers before the readers run.
        self.shared_kv[self.number] = key.clone(), value.clone()
        return key, value

    @contextlib.contextmanager
    def absorbed(self, query: torch.Tensor, output: torch.Tensor) -> Iterator[Pair]:
        """Yields a query and an output for attention over the keys and values as they are stored.

        Only with MLA do they differ from those given, which must be a step's leading rows. The
        result is then expanded into `output` on leaving.
        """
        if not self.shape.is_mla:
            yield query, output
            return
        latents = query.new_zeros(*query.shape[:2], self.module.kv_lora_rank)
        yield host.absorb_query(self.module, query), latents
        host.expand_output(self.module, latents, output)

    def expand(self, key: torch.Tensor, value: torch.Tensor) -> Pair:
        """Returns stored keys and values as unabsorbed queries meet them, without LoRA."""
        if not self.shape.is_mla:
            return key, value
        content = torch.einsum("tl,hdl->thd", value[:, 0], self.module.W_UK_T)
        rope = key[..., value.shape[-1] :].expand(-1, content.shape[1], -1)
        values = torch.einsum("tl,hld->thd", value[:, 0], self.module.W_UV)
        return torch.cat([content, rope], -1), values.contiguous()

    def blank_token(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        """Returns one token's unabsorbed query, and its key and value as stored, all zero."""
        shape, dtype = self.shape, self.module.act_dtype
        query_dim = shape.expanded_dims[0] if shape.expanded_dims else shape.key_dim
        sizes = (
            (shape.num_heads, query_dim),
            (shape.num_kv_heads, shape.key_dim),
            (shape.num_kv_heads, shape.value_dim),
        )
        return tuple(torch.zeros(1, *size, dtype=dtype, device=device) for size in sizes)


def recurrent_layers(config: VllmConfig) -> dict[str, Any]:
    context = config.compilation_config.static_forward_context
    return {name: layer for name, layer in context.items() if isinstance(layer, MambaBase)}


def find_layers(config: VllmConfig) -> dict[int, VllmLayer]:
    """Returns this rank's attention layers by number, and refuses any that cannot be run."""
    found: dict[str, VllmLayer] = {}
    shared_kv: dict[int, Pair] = {}
    context = config.compilation_config.static_forward_context
    for name, module in context.items():
        if not isinstance(module, AttentionLayerBase) or isinstance(module, MambaBase):
            continue
        target = module.kv_sharing_target_layer_name
        if module.is_draft_layer:
            if target in found or getattr(module, "kv_cache_dtype", None) in PRESETS:
                raise unsupported(
                    "a draft model with a compressed cache, or one that reads the target's",
                    "Give --speculative-config another method or kv_cache_dtype",
                )
        elif module.get_kv_cache_config(config) is not None:
            _check(module)
            number, scoring = _number(name), _scoring(config, module)
            shape = _shape(module, scoring.sliding_window)
            layer = found[name] = VllmLayer(number, number, shape, module, scoring)
            if target:
                layer.source = found[target].number
                layer.shared_kv = found[target].shared_kv = shared_kv
    layers = {layer.number: layer for layer in found.values()}
    if len(layers) != len(found):
        raise unsupported("models with more than one attention in a layer")
    return layers


def _number(name: str) -> int:
    try:
        return extract_layer_index(name)
    except AssertionError:
        raise unsupported(f"the attention layer {name}, which has no single number") from None


def _check(module: Any) -> None:
    # Subclasses and wrapped backends change the mask or the allocation behind our back.
    if type(module) not in (Attention, MLAAttention):
        raise unsupported(f"{type(module).__name__} layers")
    if module.kv_cache_dtype in PRESETS and module.attn_backend.__module__ != _BACKENDS:
        raise unsupported(f"models that insist on {module.attn_backend.__name__}")
    mla = isinstance(module, MLAAttention)
    for present, feature in (
        (getattr(module.impl, "alibi_slopes", None) is not None, "ALiBi"),
        (not mla and module.attn_type != AttentionType.DECODER, "attention that is not causal"),
        (not mla and module.kv_cache_update_bypass, "models that write the KV cache themselves"),
        (mla and module.use_sparse, "sparse attention"),
        (mla and module.kv_sharing_target_layer_name, "MLA layers that share a cache"),
    ):
        if present:
            raise unsupported(feature)


def _shape(module: Any, sliding_window: int | None) -> LayerShape:
    heads = module.num_heads, module.num_kv_heads
    if not isinstance(module, MLAAttention):
        return LayerShape(*heads, module.head_size, module.head_size_v, sliding_window)
    expanded_dims = module.qk_head_dim, module.v_head_dim
    return LayerShape(*heads, module.head_size, module.kv_lora_rank, sliding_window, expanded_dims)


def _scoring(config: VllmConfig, module: Any) -> Scoring:
    window, sinks = module.sliding_window, getattr(module.impl, "sinks", None)
    return Scoring(
        module.impl.scale,
        window if window and window < config.model_config.max_model_len else None,
        getattr(module.impl, "logits_soft_cap", None) or None,
        None if sinks is None else sinks.detach().to(torch.float32, copy=True),
    )
