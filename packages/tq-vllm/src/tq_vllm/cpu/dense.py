"""Uncompressed attention in plain PyTorch: the baseline when no preset is chosen."""

import itertools
from typing import Any, ClassVar

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionBackend

from tq_kernels.paged import DTYPES
from tq_vllm.backend import PlainAttentionImpl
from tq_vllm.metadata import Builder, Metadata


class DenseImpl(PlainAttentionImpl):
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
            return output.zero_()
        common, block_size = attn_metadata.common, kv_cache.shape[2]
        spans = itertools.pairwise(common.query_start_loc_cpu.tolist())
        for (low, high), length, table in zip(
            spans, common.seq_lens.tolist(), common.block_table_tensor, strict=False
        ):
            positions = torch.arange(length)
            blocks, slots = table[positions // block_size], positions % block_size
            new = slice(length - (high - low), length)
            kv_cache[blocks[new], :, slots[new]] = torch.cat([key[low:high], value[low:high]], -1)
            keys, values = kv_cache[blocks, :, slots].split([key.shape[-1], value.shape[-1]], -1)
            q, k, v = (x.transpose(0, 1)[None].float() for x in (query[low:high], keys, values))
            visible = positions <= positions[new, None]
            attended = scaled_dot_product_attention(
                q, k, v, visible, scale=self.scale, enable_gqa=True
            )
            output[low:high] = attended[0].transpose(0, 1)
        return output


class DenseBackend(AttentionBackend):
    supported_dtypes: ClassVar = list(DTYPES)
    supported_kv_cache_dtypes: ClassVar = ["auto"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return DenseImpl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder
