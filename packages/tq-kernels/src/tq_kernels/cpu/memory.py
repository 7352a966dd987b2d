"""Tensors as the addresses and byte strides that make up a kernel's job."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numba import float32, int32, int64, uint8, uint16, uint32
from numpy.typing import NDArray

from tq_core import Codec
from tq_kernels.cpu.simd import Pointer, convert, jit, load, pointer, save, swap_float16, view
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


def empty(count: int, floats: int) -> torch.Tensor:
    return torch.empty((count, floats), dtype=torch.float32, device="cpu")


def rows(tensor: torch.Tensor) -> Rows:
    (token_stride, head_stride, _), size = tensor.stride(), tensor.itemsize
    return Rows(tensor.data_ptr(), token_stride * size, head_stride * size)


def _pool(pool: torch.Tensor, table: torch.Tensor, block_tokens: int) -> Pool:
    strides, size = pool.stride(), pool.itemsize
    return Pool(
        pool.data_ptr(),
        strides[0] * size,
        strides[1] * size,
        strides[2] * size,
        block_tokens,
        table.data_ptr(),
        table.stride(0),
        table.shape[1],
    )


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


def describe(cache: LayerCache, batch: Batch) -> tuple[Step, Side, Side, Pool, Pool, Pool]:
    """The step, the keys, the values, and the pools of pages, recent tokens and sinks."""
    return (
        Step(
            batch.query_starts.data_ptr(),
            batch.seq_lens.data_ptr(),
            batch.exact_starts.data_ptr(),
            batch.size,
            cache.num_kv_heads,
            cache.num_sinks,
            DTYPES.index(cache.recent.dtype),
            cache.recent.itemsize,
            cache.value_offset * cache.recent.itemsize,
        ),
        _side(cache.keys, cache.layout.key_placements),
        _side(cache.values, cache.layout.value_placements),
        _pool(cache.pages, batch.page_table, PAGE_TOKENS),
        _pool(cache.recent, batch.recent_table, cache.recent.shape[2]),
        _pool(cache.sinks, batch.sink_table, cache.sinks.shape[2]),
    )


@jit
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
