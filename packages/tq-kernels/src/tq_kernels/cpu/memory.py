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


def _pool_geometry(pool: torch.Tensor, block_tokens: int) -> tuple[int, ...]:
    block, head, token = (stride * pool.itemsize for stride in pool.stride()[:3])
    return block, head, token, block_tokens


def _pool(pool: torch.Tensor, geometry: tuple[int, ...], table: torch.Tensor) -> tuple[int, ...]:
    return pool.data_ptr(), *geometry, table.data_ptr(), table.stride(0), table.shape[1]


@functools.cache
def _placement_table(placements: tuple[Placement, ...]) -> tuple[int, NDArray[np.int64]]:
    """The cache keeps the array alive for as long as its address is in use."""
    table = np.array(placements, np.int64)
    return table.ctypes.data, table


def _side_geometry(codec: Codec, placements: tuple[Placement, ...]) -> tuple[int, ...]:
    return codec.dim, codec.width, _placement_table(placements)[0], len(placements)


def _side(codec: Codec, geometry: tuple[int, ...]) -> Side:
    dim, width, placements, segments = geometry
    return Side(dim, width, codec.mean.data_ptr(), codec.synthesis.data_ptr(), placements, segments)


def _geometry(cache: LayerCache) -> tuple[tuple[int, ...], ...]:
    size = cache.recent.itemsize
    return (
        (
            cache.num_kv_heads,
            cache.num_sinks,
            DTYPES.index(cache.recent.dtype),
            size,
            cache.value_offset * size,
        ),
        _side_geometry(cache.keys, cache.layout.key_placements),
        _side_geometry(cache.values, cache.layout.value_placements),
        _pool_geometry(cache.pages, PAGE_TOKENS),
        _pool_geometry(cache.recent, cache.recent.shape[2]),
        _pool_geometry(cache.sinks, cache.sinks.shape[2]),
    )


# A cache is frozen and serves many steps. Its tensors' addresses are not remembered, because a
# tensor's memory can move: sending it to another process moves it to shared memory.
_geometries: weakref.WeakKeyDictionary[LayerCache, tuple[tuple[int, ...], ...]] = (
    weakref.WeakKeyDictionary()
)


def describe(cache: LayerCache, batch: Batch) -> tuple[Any, ...]:
    """The fields of a `Step`, both `Side`s, and the `Pool`s of pages, recent tokens and sinks."""
    geometry = _geometries.get(cache) or _geometries.setdefault(cache, _geometry(cache))
    shape, keys, values, pages, recent, sinks = geometry
    lengths = (
        batch.query_starts.data_ptr(),
        batch.seq_lens.data_ptr(),
        batch.exact_starts.data_ptr(),
    )
    return (
        (*lengths, batch.size, *shape),
        _side(cache.keys, keys),
        _side(cache.values, values),
        _pool(cache.pages, pages, batch.page_table),
        _pool(cache.recent, recent, batch.recent_table),
        _pool(cache.sinks, sinks, batch.sink_table),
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
