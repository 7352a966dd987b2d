"""From a cache, a batch and their tensors to the kernels' grouped arguments."""

import functools
import math
from typing import Any

import torch
import triton.language as tl

from tq_core import Codec
from tq_kernels.gpu.memory import (
    LOG2_E,
    ExactPool,
    ExactTokens,
    Maps,
    Pages,
    Rows,
    Sequences,
    Side,
    Softmax,
)
from tq_kernels.paged import Batch, LayerCache, Scoring

_WIDEST_LOAD = 16

constant = functools.lru_cache(maxsize=None, typed=True)(tl.constexpr)
"""One `tl.constexpr` for each value, so that Triton finds its compiled kernel by identity."""


def sides(cache: LayerCache) -> dict[str, Any]:
    """The compile-time arguments `KEYS` and `VALUES`. Triton 3.6 needs such tuples marked."""
    keys, values, layout = cache.keys, cache.values, cache.layout
    key_side = Side(keys.dim, keys.width, 0, layout.key_placements)
    value_side = Side(values.dim, values.width, cache.value_offset, layout.value_placements)
    return {"KEYS": constant(key_side), "VALUES": constant(value_side)}


def rows(tensor: torch.Tensor) -> Rows:
    return Rows(tensor, *tensor.stride()[:2])


def maps(codec: Codec) -> Maps:
    return Maps(codec.mean, codec.synthesis)


def pages(cache: LayerCache) -> Pages:
    return Pages(cache.pages, *cache.pages.stride()[:2])


def exact_pool(pool: torch.Tensor, table: torch.Tensor) -> ExactPool:
    block_stride, head_stride, token_stride, _ = pool.stride()
    strides, block_tokens = (block_stride, head_stride, token_stride), constant(pool.shape[2])
    return ExactPool(pool, *strides, block_tokens, table, table.stride(0), table.shape[1])


def sequences(cache: LayerCache, batch: Batch, window: int | None) -> Sequences:
    lengths = batch.query_starts, batch.seq_lens, batch.exact_starts
    return Sequences(*lengths, cache.num_sinks, window or 0, constant(window is not None))


def exact_tokens(
    key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch, window: int | None
) -> ExactTokens:
    tensors = key, value, cache.recent, cache.sinks
    strides = [stride * x.itemsize for x in tensors for stride in x.stride()[:-1]]
    return ExactTokens(
        rows(key),
        rows(value),
        exact_pool(cache.recent, batch.recent_table),
        exact_pool(cache.sinks, batch.sink_table),
        sequences(cache, batch, window),
        constant(math.gcd(_WIDEST_LOAD, *strides, *(x.data_ptr() for x in tensors))),
    )


def softmax(scoring: Scoring) -> Softmax:
    """Members that the scoring lacks are zero."""
    cap, sinks = scoring.soft_cap, scoring.sink_logits
    return Softmax(
        scoring.scale * LOG2_E.value,
        (cap or 0) * LOG2_E.value,
        0 if sinks is None else sinks,
        constant(cap is not None),
        constant(sinks is not None),
    )
