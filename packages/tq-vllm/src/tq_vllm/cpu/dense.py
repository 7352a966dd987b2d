"""Uncompressed attention in plain PyTorch: the baseline when no preset is chosen."""

import itertools
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionCGSupport

from tq_cache import UsageError
from tq_cache.score.prefill import RaggedLengths, reference_engine
from tq_kernels import Scoring
from tq_vllm.score.base import BaseBackend, BaseImpl
from tq_vllm.score.metadata import Builder, Metadata


class DenseImpl(BaseImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.alibi_slopes is not None:
            raise UsageError("TQ_VLLM_CPU=1 cannot run this attention: ALiBi not supported")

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
    ) -> None:
        if attn_metadata is None:
            output.zero_()
            return
        shared = layer.kv_sharing_target_layer_name is not None
        tokens = None if shared else torch.cat([key, value], -1)
        for rows, seen in self._histories(tokens, kv_cache, attn_metadata, layer.sliding_window):
            keys, values = seen.split([layer.head_size, layer.head_size_v], -1)
            output[rows] = self._attend(query[rows], keys, values, layer.sliding_window)

    def _histories(
        self,
        tokens: torch.Tensor | None,
        pool: torch.Tensor,
        metadata: Metadata,
        window: int | None,
    ) -> list[tuple[slice, torch.Tensor]]:
        """Stores the step's tokens, and returns each request's rows and the tokens they see."""
        common, size, fp8 = metadata.common, pool.shape[2], self.kv_cache_dtype.startswith("fp8")
        if tokens is not None and fp8:
            tokens = tokens.clamp(-448, 448).to(torch.float8_e4m3fn).view(pool.dtype)
        spans = itertools.pairwise(common.query_start_loc_cpu.tolist())
        found = []
        for (low, high), end, table in zip(
            spans, common.seq_lens.tolist(), metadata.block_table, strict=False
        ):
            if new := high - low:
                positions = torch.arange(max(0, end - new - (window or end) + 1), end)
                blocks, slots = table[positions // size], positions % size
                if tokens is not None:
                    pool[blocks[-new:], :, slots[-new:]] = tokens[low:high]
                found.append((slice(low, high), blocks, slots))
        dtype = torch.float8_e4m3fn if fp8 else pool.dtype
        return [(rows, pool[b, :, s].view(dtype).float()) for rows, b, s in found]

    def _attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int | None
    ) -> torch.Tensor:
        scoring, outputs = Scoring(self.scale, window, self.logits_soft_cap or None), []
        end = len(keys) - len(query)
        for queries in query.float().split(256):
            end += len(queries)
            ragged = RaggedLengths((len(queries),), (end,), causal=True)
            output, lse = reference_engine(queries, keys[:end], values[:end], ragged, scoring)
            if self.sinks is not None:
                output *= (lse - self.sinks).sigmoid()[..., None]
            outputs.append(output)
        return torch.cat(outputs)


class DenseMlaImpl(DenseImpl):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._expansion, self._window = arguments["kv_b_proj"], arguments["sliding_window"]

    def reserve_workspace(self) -> None:
        pass

    def forward_mha(
        self,
        query: torch.Tensor,
        latent: torch.Tensor,
        rope_key: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Metadata,
        *_: Any,
        output: torch.Tensor,
        **__: Any,
    ) -> None:
        tokens, sizes = (
            torch.cat([latent[:, None], rope_key], -1),
            [latent.shape[-1], rope_key.shape[-1]],
        )
        for rows, seen in self._histories(tokens, kv_cache[:, None], attn_metadata, self._window):
            latents, rope = seen.to(query.dtype).split(sizes, -1)
            expanded = self._expansion(latents[:, 0])[0].unflatten(1, (self.num_heads, -1))
            content, values = expanded.tensor_split([query.shape[-1] - sizes[1]], -1)
            keys = torch.cat([content, rope.expand(-1, self.num_heads, -1)], -1)
            output[rows] = self._attend(query[rows], keys, values, self._window).flatten(1)


class _DenseBuilder(Builder):
    @classmethod
    def get_cudagraph_support(cls, *_: Any) -> AttentionCGSupport:
        return AttentionCGSupport.NEVER


class DenseBackend(BaseBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "fp8", "fp8_e4m3"]
    builder = _DenseBuilder
    implementation = DenseImpl


class DenseMlaBackend(DenseBackend):
    implementation = DenseMlaImpl

    @classmethod
    def is_mla(cls) -> bool:
        return True
