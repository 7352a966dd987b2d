"""The attention backend for MHA and GQA."""

import functools
from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, MultipleOf
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

import tq_kernels
from tq_cache import PRESETS
from tq_cache.codecs import LayerCodecs
from tq_kernels import PAGE_TOKENS, Scoring
from tq_kernels.layout import MAX_WIDTH, WIDTH_MULTIPLE
from tq_kernels.paged import DTYPES
from tq_vllm.config import unsupported
from tq_vllm.metadata import Builder, Metadata, RecentBuilder

RECENT_SUFFIX, SINKS_SUFFIX = ".recent", ".sinks"


class TurboQuantBackend(AttentionBackend):
    supported_dtypes: ClassVar = list(DTYPES)
    supported_kv_cache_dtypes: ClassVar = list(PRESETS)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return TurboQuantImpl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [PAGE_TOKENS]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(WIDTH_MULTIPLE, MAX_WIDTH + 1, WIDTH_MULTIPLE))

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        # Only here do groups with different page sizes share blocks without being padded alike.
        return (KVCacheLayout.BLHNC,)


@functools.cache
def pages_backend(token_bytes: int) -> type[TurboQuantBackend]:
    """`customize_spec` is not told its layer, so each page size has a class of its own."""

    def customize_spec(spec: AttentionSpec) -> AttentionSpec:
        return replace(spec, state_content_bytes=token_bytes)

    members = {"customize_spec": staticmethod(customize_spec), "__module__": __name__}
    return type(f"TurboQuantBackend{token_bytes}", (TurboQuantBackend,), members)


class SinksBackend(TurboQuantBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(1)]


class RecentBackend(SinksBackend):
    @staticmethod
    def get_builder_cls() -> type:
        return RecentBuilder


class PlainAttentionImpl(AttentionImpl):
    """Causal attention and nothing more. Refuses the variants that backend selection never sees."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **extras: Any,
    ) -> None:
        for given, feature in (
            (alibi_slopes, "ALiBi"),
            (logits_soft_cap or None, "soft-capped attention"),
            (kv_sharing_target_layer_name, "layers that share a KV cache"),
            *((value, f"attention with {name}") for name, value in extras.items()),
        ):
            if given is not None:
                raise unsupported(feature)
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype


class TurboQuantImpl(PlainAttentionImpl):
    """The worker sets `codecs` and `num_sinks` after loading."""

    codecs: LayerCodecs
    num_sinks: int

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Metadata | None,
        output: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        if attn_metadata is None:
            # vLLM is measuring peak memory, which must include the kernels' scratch.
            scratch = tq_kernels.scratch_bytes(len(query) * self.num_heads, *self.codecs[:2])
            query.new_empty(scratch, dtype=torch.uint8)
            return output.zero_()
        context = get_forward_context()
        names = layer.layer_name + RECENT_SUFFIX, layer.layer_name + SINKS_SUFFIX
        recent, sinks = (context.no_compile_layers[name].kv_cache for name in names)
        cache = self.codecs.over(kv_cache.flatten(2), recent, sinks, self.num_sinks)
        parts = attn_metadata.parts(*(context.attn_metadata[name] for name in names))
        # A request may hit a prefix that another computes in this step, so all stores come first.
        (rows, batch), *later = parts
        for span, other in later:
            tq_kernels.store(key[span], value[span], cache, other)
        scoring = Scoring(self.scale)
        tq_kernels.step(query[rows], key[rows], value[rows], cache, batch, scoring, output[rows])
        for span, other in later:
            tq_kernels.attend(
                query[span], key[span], value[span], cache, other, scoring, output[span]
            )
        return output
