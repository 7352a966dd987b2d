"""Tensors as the addresses and byte strides that make up a kernel's job."""

import functools
import weakref
from typing import Any, NamedTuple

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


class Rows(NamedTuple):
    """`[tokens, heads, dim]`"""

    address: int
    token_stride: int
    head_stride: int


class Pool(NamedTuple):
    """`[blocks, heads, ...]` with its block table."""

    address: int
    block_stride: int
    head_stride: int
    token_stride: int
    block_tokens: int
    table: int
    table_stride: int
    columns: int


class Side(NamedTuple):
    """The codec and the placements of the keys, or of the values."""

    dim: int
    width: int
    mean: int
    synthesis: int
    placements: int
    num_segments: int


class Step(NamedTuple):
    query_starts: int
    seq_lens: int
    exact_starts: int
    num_seqs: int
    num_kv_heads: int
    num_sinks: int
    dtype: int
    itemsize: int
    value_offset: int
    """In bytes, in an exact token. Values with none are the keys' leading part."""


def empty(floats: int) -> torch.Tensor:
    return torch.empty(floats, dtype=torch.float32, device="cpu")


def rows(tensor: torch.Tensor) -> Rows:
    (token_stride, head_stride, _), size = tensor.stride(), tensor.itemsize
    return Rows(tensor.data_ptr(), token_stride * size, head_stride * size)


def _pool(pool: torch.Tensor, block_tokens: int) -> tuple[int, ...]:
    block, head, token = (stride * pool.itemsize for stride in pool.stride()[:3])
    return pool.data_ptr(), block, head, token, block_tokens


def _table(table: torch.Tensor) -> tuple[int, ...]:
    return table.data_ptr(), table.stride(0), table.shape[1]


@functools.cache
def _placement_table(placements: tuple[Placement, ...]) -> tuple[int, NDArray[np.int64]]:
    """The cache keeps the array alive for as long as its address is in use."""
    table = np.array(placements, np.int64)
    return table.ctypes.data, table


def _side(codec: Codec, placements: tuple[Placement, ...]) -> Side:
    return Side(
        codec.dim,
        codec.width,
        codec.mean.data_ptr(),
        codec.synthesis.data_ptr(),
        _placement_table(placements)[0],
        len(placements),
    )


def _describe_cache(cache: LayerCache) -> tuple[Any, ...]:
    size = cache.recent.itemsize
    return (
        (
            cache.num_kv_heads,
            cache.num_sinks,
            DTYPES.index(cache.recent.dtype),
            size,
            cache.value_offset * size,
        ),
        _side(cache.keys, cache.layout.key_placements),
        _side(cache.values, cache.layout.value_placements),
        _pool(cache.pages, PAGE_TOKENS),
        _pool(cache.recent, cache.recent.shape[2]),
        _pool(cache.sinks, cache.sinks.shape[2]),
    )


def _describe_batch(batch: Batch) -> tuple[Any, ...]:
    lengths = batch.query_starts, batch.seq_lens, batch.exact_starts
    tables = batch.page_table, batch.recent_table, batch.sink_table
    return (*(tensor.data_ptr() for tensor in lengths), batch.size), *map(_table, tables)


def _cache_addresses(cache: LayerCache) -> list[int]:
    keys, values = cache.keys, cache.values
    pools = cache.pages, cache.recent, cache.sinks
    return [
        x.data_ptr() for x in (*pools, keys.mean, keys.synthesis, values.mean, values.synthesis)
    ]


# Both are frozen, and a cache serves many steps as a batch serves many layers.
_described: weakref.WeakKeyDictionary[LayerCache | Batch, tuple[Any, ...]] = (
    weakref.WeakKeyDictionary()
)


def describe(cache: LayerCache, batch: Batch) -> tuple[Any, ...]:
    """The fields of a `Step`, both `Side`s, and the `Pool`s of pages, recent tokens and sinks."""
    # A tensor's memory can move between steps: sending it to another process makes it shared.
    known, addresses = _described.get(cache), _cache_addresses(cache)
    if known is None or known[0] != addresses:
        known = _described[cache] = addresses, *_describe_cache(cache)
    _, shape, keys, values, pages, recent, sinks = known
    lengths, page_table, recent_table, sink_table = _described.get(batch) or _described.setdefault(
        batch, _describe_batch(batch)
    )
    return (
        lengths + shape,
        keys,
        values,
        pages + page_table,
        recent + recent_table,
        sinks + sink_table,
    )


@inlined
def placement(side: Side, segment: int) -> Placement:
    p = pointer(side.placements, int64) + segment * _PLACEMENT_FIELDS
    return Placement(p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7])


@jit
def new_tokens(step: Step, seq: int) -> tuple[int, int, int]:
    """The row of a sequence's first new token, that token's position, and how many there are."""
    starts = pointer(step.query_starts, int32)
    count = starts[seq + 1] - starts[seq]
    return starts[seq] - starts[0], pointer(step.seq_lens, int32)[seq] - count, count


@jit
def row_at(tensor: Rows, token: int, head: int) -> Pointer:
    return pointer(tensor.address + token * tensor.token_stride + head * tensor.head_stride, uint8)


@jit
def block_address(pool: Pool, seq: int, head: int, column: int) -> int:
    block = pointer(pool.table, int32)[seq * pool.table_stride + column]
    return pool.address + block * pool.block_stride + head * pool.head_stride


@jit
def block_at(pool: Pool, seq: int, head: int, column: int) -> Pointer:
    return pointer(block_address(pool, seq, head, column), uint8)


@jit
def token_at(pool: Pool, seq: int, head: int, position: int) -> Pointer:
    block = block_at(pool, seq, head, position // pool.block_tokens % pool.columns)
    return block + position % pool.block_tokens * pool.token_stride


@inlined
def touch(start: Pointer, count: int, step: int) -> None:
    """Prefetch every `step`th of `count` bytes, and the last."""
    for i in range(0, count, step):
        prefetch(start + i)
    prefetch(start + (count - 1))


@jit
def read_floats(target: Pointer, source: Pointer, count: int, dtype: int) -> None:
    """Widen `count` numbers, a multiple of 16, to float32."""
    for i in range(0, count, 16):
        if dtype == FLOAT32:
            save(target + i, load(pointer(source, float32) + i, 16))
        elif dtype == BFLOAT16:
            save(target + i, convert(load(pointer(source, uint16) + i, 16), uint32) << 16)
        else:
            save(target + i, swap_float16(load(pointer(source, uint16) + i, 16)))


@jit
def write_floats(target: Pointer, source: Pointer, count: int, dtype: int) -> None:
    """The inverse of `read_floats`, rounding to the nearest, ties to even."""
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
