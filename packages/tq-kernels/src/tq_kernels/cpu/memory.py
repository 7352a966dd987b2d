"""Describes tensors by the addresses and byte strides that make up a kernel's job."""

import functools
import weakref
from typing import NamedTuple

import numpy as np
import torch
from numba import float32, int32, int64, uint8, uint16, uint32
from numpy.typing import NDArray

from tq_core import Codec
from tq_kernels.cpu.simd import (
    Pointer,
    convert,
    inlined,
    jit,
    load,
    pointer,
    prefetch,
    save,
    swap_float16,
    view,
)
from tq_kernels.layout import PAGE_TOKENS, Placement
from tq_kernels.paged import DTYPES, Batch, LayerCache

FLOAT32, BFLOAT16 = DTYPES.index(torch.float32), DTYPES.index(torch.bfloat16)
_PLACEMENT_FIELDS = len(Placement._fields)


class TensorView(NamedTuple):
    """Locates a `[tokens, heads, head_dim]` tensor."""

    address: int
    token_stride: int
    head_stride: int


class PoolView(NamedTuple):
    """Locates a `[blocks, num_kv_heads, ...]` pool and its block table."""

    address: int
    block_stride: int
    head_stride: int
    token_stride: int
    block_tokens: int
    table: int
    table_stride: int
    columns: int


class CodecView(NamedTuple):
    """Locates the codec and the placements of the keys, or of the values."""

    dim: int
    width: int
    mean: int
    synthesis: int
    placements: int
    num_segments: int


class StepView(NamedTuple):
    """Locates a batch's lengths, and describes the layer's exact tokens."""

    query_starts: int
    seq_lens: int
    exact_starts: int
    num_seqs: int
    num_kv_heads: int
    num_sinks: int
    dtype: int
    itemsize: int
    value_offset: int
    """The value starts at this byte of an exact token. Values at zero are part of the key."""


def empty(floats: int) -> torch.Tensor:
    return torch.empty(floats, dtype=torch.float32, device="cpu")


def tensor_view(tensor: torch.Tensor) -> TensorView:
    (token_stride, head_stride, _), size = tensor.stride(), tensor.itemsize
    return TensorView(tensor.data_ptr(), token_stride * size, head_stride * size)


def _pool_fields(pool: torch.Tensor, block_tokens: int) -> tuple[int, ...]:
    """Returns the fields of a `PoolView` that do not depend on the batch."""
    block, head, token = (stride * pool.itemsize for stride in pool.stride()[:3])
    return pool.data_ptr(), block, head, token, block_tokens


def _table_fields(table: torch.Tensor) -> tuple[int, ...]:
    """Returns the fields of a `PoolView` that describe its block table."""
    return table.data_ptr(), table.stride(0), table.shape[1]


@functools.cache
def _placement_table(placements: tuple[Placement, ...]) -> tuple[int, NDArray[np.int64]]:
    """Returns the placements as an array, with its address. Memoizing keeps the array alive."""
    table = np.array(placements, np.int64)
    return table.ctypes.data, table


def _codec_view(codec: Codec, placements: tuple[Placement, ...]) -> CodecView:
    return CodecView(
        codec.dim,
        codec.width,
        codec.mean.data_ptr(),
        codec.synthesis.data_ptr(),
        _placement_table(placements)[0],
        len(placements),
    )


def _cache_addresses(cache: LayerCache) -> list[int]:
    keys, values = cache.keys, cache.values
    pools = [cache.pages, cache.recent, cache.sinks]
    codec_tensors = [keys.mean, keys.synthesis, values.mean, values.synthesis]
    return [tensor.data_ptr() for tensor in pools + codec_tensors]


class _CacheFields:
    """Holds the parts of the views that depend only on the cache."""

    def __init__(self, cache: LayerCache) -> None:
        dtype, itemsize = DTYPES.index(cache.recent.dtype), cache.recent.itemsize
        value_offset = cache.value_offset * itemsize
        self.addresses = _cache_addresses(cache)
        self.step = cache.num_kv_heads, cache.num_sinks, dtype, itemsize, value_offset
        self.keys = _codec_view(cache.keys, cache.layout.key_placements)
        self.values = _codec_view(cache.values, cache.layout.value_placements)
        self.pages = _pool_fields(cache.pages, PAGE_TOKENS)
        self.recent = _pool_fields(cache.recent, cache.recent.shape[2])
        self.sinks = _pool_fields(cache.sinks, cache.sinks.shape[2])


class _BatchFields:
    """Holds the parts of the views that depend only on the batch."""

    def __init__(self, batch: Batch) -> None:
        self.step = (
            batch.query_starts.data_ptr(),
            batch.seq_lens.data_ptr(),
            batch.exact_starts.data_ptr(),
            batch.size,
        )
        self.pages = _table_fields(batch.page_table)
        self.recent = _table_fields(batch.recent_table)
        self.sinks = _table_fields(batch.sink_table)


# Caches and batches are frozen. A cache serves many steps, and a batch serves many layers.
_cache_fields: weakref.WeakKeyDictionary[LayerCache, _CacheFields] = weakref.WeakKeyDictionary()
_batch_fields: weakref.WeakKeyDictionary[Batch, _BatchFields] = weakref.WeakKeyDictionary()


def describe(
    cache: LayerCache, batch: Batch
) -> tuple[StepView, CodecView, CodecView, PoolView, PoolView, PoolView]:
    """Returns views of the step, the keys, the values, the pages, recent tokens and sinks."""
    of_cache = _cache_fields.get(cache)
    # A tensor's memory can move between steps: sending it to another process makes it shared.
    if of_cache is None or of_cache.addresses != _cache_addresses(cache):
        of_cache = _cache_fields[cache] = _CacheFields(cache)
    of_batch = _batch_fields.get(batch)
    if of_batch is None:
        of_batch = _batch_fields[batch] = _BatchFields(batch)
    return (
        StepView._make(of_batch.step + of_cache.step),
        of_cache.keys,
        of_cache.values,
        PoolView._make(of_cache.pages + of_batch.pages),
        PoolView._make(of_cache.recent + of_batch.recent),
        PoolView._make(of_cache.sinks + of_batch.sinks),
    )


@inlined
def placement(codec: CodecView, segment: int) -> Placement:
    p = pointer(codec.placements, int64) + segment * _PLACEMENT_FIELDS
    return Placement(p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7])


@jit
def new_tokens(step: StepView, seq: int) -> tuple[int, int, int]:
    """Returns a sequence's first new token's index in the step, its position, and their count."""
    starts = pointer(step.query_starts, int32)
    count = starts[seq + 1] - starts[seq]
    return starts[seq] - starts[0], pointer(step.seq_lens, int32)[seq] - count, count


@jit
def row_at(tensor: TensorView, token: int, head: int) -> Pointer:
    return pointer(tensor.address + token * tensor.token_stride + head * tensor.head_stride, uint8)


@jit
def block_address(pool: PoolView, seq: int, head: int, column: int) -> int:
    block = pointer(pool.table, int32)[seq * pool.table_stride + column]
    return pool.address + block * pool.block_stride + head * pool.head_stride


@jit
def block_at(pool: PoolView, seq: int, head: int, column: int) -> Pointer:
    return pointer(block_address(pool, seq, head, column), uint8)


@jit
def token_at(pool: PoolView, seq: int, head: int, position: int) -> Pointer:
    block = block_at(pool, seq, head, position // pool.block_tokens % pool.columns)
    return block + position % pool.block_tokens * pool.token_stride


@inlined
def prefetch_range(start: Pointer, count: int, step: int) -> None:
    """Prefetches every `step`th of `count` bytes, and the last one."""
    for i in range(0, count, step):
        prefetch(start + i)
    prefetch(start + (count - 1))


@jit
def read_floats(target: Pointer, source: Pointer, count: int, dtype: int) -> None:
    """Widens `count` numbers, a multiple of 16, to float32."""
    for i in range(0, count, 16):
        if dtype == FLOAT32:
            save(target + i, load(pointer(source, float32) + i, 16))
        elif dtype == BFLOAT16:
            save(target + i, convert(load(pointer(source, uint16) + i, 16), uint32) << 16)
        else:
            save(target + i, swap_float16(load(pointer(source, uint16) + i, 16)))


@jit
def write_floats(target: Pointer, source: Pointer, count: int, dtype: int) -> None:
    """Reverses `read_floats`, rounding to nearest with ties to even."""
    for i in range(0, count, 16):
        x = load(source + i, 16)
        if dtype == FLOAT32:
            save(pointer(target, float32) + i, x)
        elif dtype == BFLOAT16:
            bits = view(x, uint32)
            rounded = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
            save(pointer(target, uint16) + i, convert(rounded, uint16))
        else:
            save(pointer(target, uint16) + i, swap_float16(x))
