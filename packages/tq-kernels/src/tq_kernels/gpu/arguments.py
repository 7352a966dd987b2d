"""Builds the kernels' grouped arguments from a cache, a batch and their tensors."""

import functools
import math
from typing import Any

import torch
import triton.language as tl

from tq_core import Codec
from tq_kernels.gpu.memory import (
    LOG2_E,
    CodecTensors,
    ExactPool,
    ExactTokens,
    PagePool,
    Sequences,
    SoftmaxParams,
    StridedTensor,
    VectorLayout,
)
from tq_kernels.paged import Batch, LayerCache, Scoring

_MAX_LOAD_BYTES = 16

constant = functools.lru_cache(maxsize=None, typed=True)(tl.constexpr)
"""Returns the same `tl.constexpr` for equal values, so that Triton can compare by identity."""


def vector_layouts(cache: LayerCache) -> dict[str, Any]:
    """Returns the arguments `KEYS` and `VALUES`. Triton 3.6 needs such tuples marked constant."""
    keys, values, layout = cache.keys, cache.values, cache.layout
    key_layout = VectorLayout(keys.dim, keys.width, 0, layout.key_placements)
    value_layout = VectorLayout(
        values.dim, values.width, cache.value_offset, layout.value_placements
    )
    return {"KEYS": constant(key_layout), "VALUES": constant(value_layout)}


def strided(tensor: torch.Tensor) -> StridedTensor:
    return StridedTensor(tensor, tensor.stride(0), tensor.stride(1))


def codec_tensors(codec: Codec) -> CodecTensors:
    return CodecTensors(codec.mean, codec.synthesis)


def pages(cache: LayerCache) -> PagePool:
    return PagePool(cache.pages, cache.pages.stride(0), cache.pages.stride(1))


def exact_pool(pool: torch.Tensor, table: torch.Tensor) -> ExactPool:
    block_stride, head_stride, token_stride, _ = pool.stride()
    return ExactPool(
        data=pool,
        block_stride=block_stride,
        head_stride=head_stride,
        token_stride=token_stride,
        block_tokens=constant(pool.shape[2]),
        table=table,
        table_stride=table.stride(0),
        columns=table.shape[1],
    )


def sequences(cache: LayerCache, batch: Batch, window: int | None) -> Sequences:
    return Sequences(
        batch.query_starts,
        batch.seq_lens,
        batch.exact_starts,
        cache.num_sinks,
        sliding_window=window or 0,
        has_sliding_window=constant(window is not None),
    )


def exact_tokens(
    key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch, window: int | None
) -> ExactTokens:
    tensors = key, value, cache.recent, cache.sinks
    strides = [stride * x.itemsize for x in tensors for stride in x.stride()[:-1]]
    return ExactTokens(
        strided(key),
        strided(value),
        exact_pool(cache.recent, batch.recent_table),
        exact_pool(cache.sinks, batch.sink_table),
        sequences(cache, batch, window),
        constant(math.gcd(_MAX_LOAD_BYTES, *strides, *(x.data_ptr() for x in tensors))),
    )


def softmax(scoring: Scoring) -> SoftmaxParams:
    """Converts `scoring` to base two. Unused members are zero, and their flags compile them out."""
    cap, sinks = scoring.soft_cap, scoring.sink_logits
    return SoftmaxParams(
        scoring.scale * LOG2_E.value,
        (cap or 0) * LOG2_E.value,
        0 if sinks is None else sinks,
        constant(cap is not None),
        constant(sinks is not None),
    )
