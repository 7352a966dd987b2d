"""The fused store: centre, map, round with feedback, pack, and copy the exact tokens."""

import math

import numpy as np
import torch
from numba import float32, prange, uint8, uint16
from numpy.typing import NDArray

from tq_kernels.cpu import memory
from tq_kernels.cpu.linear import add_product, add_scaled, dot, fill_zeros
from tq_kernels.cpu.memory import BFLOAT16, Pool, Rows, Side, Step
from tq_kernels.cpu.simd import Pointer, jit, kernel, load, pointer, save
from tq_kernels.layout import PAGE_TOKENS, Placement
from tq_kernels.paged import Batch, LayerCache
from tq_kernels.tables import (
    MASKS,
    NEAREST_CODE,
    NEAREST_LEVEL,
    PARTS,
    PLANES,
    REACH,
    SHIFTS,
    TARGET_RMS,
)

_SCRATCH_VECTORS = 4


def store(key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch) -> None:
    workers = min(torch.get_num_threads(), len(key) * cache.num_kv_heads)
    longest = max(cache.keys.dim, cache.keys.width, cache.values.dim, cache.values.width)
    scratch = np.empty((workers, _SCRATCH_VECTORS * longest + 16), np.float32)
    _store(memory.rows(key), memory.rows(value), *memory.describe(cache, batch), scratch)


@kernel
def _store(
    key: Rows,
    value: Rows,
    step: Step,
    keys: Side,
    values: Side,
    pages: Pool,
    recent: Pool,
    sinks: Pool,
    scratch: NDArray[np.float32],
) -> None:
    workers, base, stride = len(scratch), np.int64(scratch.ctypes.data), scratch.strides[0]
    for worker in prange(workers):
        share = (np.int64(worker), workers, base + np.int64(worker) * stride)
        _store_share(key, value, step, keys, values, pages, recent, sinks, share)


@jit
def _store_share(
    key: Rows,
    value: Rows,
    step: Step,
    keys: Side,
    values: Side,
    pages: Pool,
    recent: Pool,
    sinks: Pool,
    share: tuple[int, int, int],
) -> None:
    """Workers take turns by page, because neighbouring tokens' values share cache lines."""
    worker, workers, scratch = share
    key_bytes, value_bytes = keys.dim * step.itemsize, values.dim * step.itemsize
    turn = 0
    for head in range(step.num_kv_heads):
        for seq in range(step.num_seqs):
            row, start, count = memory.new_tokens(step, seq)
            for position in range(start, start + count):
                slot = position % PAGE_TOKENS
                turn += position == start or slot == 0
                if turn % workers != worker:
                    continue
                k = memory.row_at(key, row + position - start, head)
                v = memory.row_at(value, row + position - start, head)
                page = memory.block_at(pages, seq, head, position // PAGE_TOKENS)
                _encode(k, step.dtype, keys, head, page, slot, pointer(scratch, float32))
                _encode(v, step.dtype, values, head, page, slot, pointer(scratch, float32))
                for pool, kept in (
                    (recent, position >= start + count - recent.columns * recent.block_tokens),
                    (sinks, position < step.num_sinks),
                ):
                    if kept:
                        target = memory.token_at(pool, seq, head, position)
                        _copy(target, k, key_bytes)
                        _copy(target + key_bytes, v, value_bytes)


@jit
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(0, count, 32):
        save(target + i, load(source + i, 32))


@jit
def _encode(
    source: Pointer, dtype: int, side: Side, head: int, page: Pointer, slot: int, scratch: Pointer
) -> None:
    dim, width = side.dim, side.width
    centred, target, probe = scratch, scratch + dim, scratch + (dim + width)
    codes = pointer(probe + width, uint8)
    memory.read_floats(centred, source, dim, dtype)
    add_scaled(centred, pointer(side.mean, float32) + head * dim, float32(-1), dim)
    fill_zeros(target, 2 * width)
    add_product(target, centred, pointer(side.analysis, float32) + head * dim * width, dim, width)
    add_product(probe, centred, pointer(side.probe, float32) + head * dim * width, dim, width)
    for segment in range(side.num_segments):
        place = memory.placement(side, segment)
        first = place.start
        feedback = pointer(side.feedback, float32) + ((head * width + first) * width + first)
        centred[0] = _round(target + first, probe + first, feedback, width, place, codes)
        memory.write_floats(pointer(centred, uint8), centred, np.int64(16), np.int64(BFLOAT16))
        scales = pointer(page + place.scale_offset, uint16)
        scales[2 * slot + place.scale_half] = pointer(centred, uint16)[0]
        _pack(codes, place, page + (place.offset + slot * place.token_stride))


@jit
def _round(
    pending: Pointer, probe: Pointer, feedback: Pointer, stride: int, place: Placement, codes: Pointer
) -> float:
    """Fill `codes` and return the scale. `pending` starts as the target and is used up."""
    width, bits = place.width, place.bits
    wanted, achieved = dot(probe, pending, width), float32(0)
    rms = float32(math.sqrt(dot(pending, pending, width) / width))
    gain = TARGET_RMS[bits] / rms if rms > 0 else float32(0)
    for i in range(width):
        pending[i] *= gain
    for i in range(width):
        cell = float32(2) * pending[i] + float32(REACH)
        nearest = int(min(cell, float32(2 * REACH - 1))) if cell > 0 else 0
        level, codes[i] = NEAREST_LEVEL[bits, nearest], NEAREST_CODE[bits, nearest]
        achieved += probe[i] * level
        done = i // 16 * 16
        add_scaled(pending + done, feedback + (i * stride + done), level - pending[i], width - done)
    return wanted / achieved if achieved != 0 else float32(0)


@jit
def _pack(codes: Pointer, place: Placement, target: Pointer) -> None:
    bits, parts = place.bits, PARTS[place.bits]
    columns = place.width // parts
    for plane in range(PLANES[bits]):
        for column in range(columns):
            byte = 0
            for pair in range(parts // 2):
                first = column * parts + 2 * pair
                nibbles = np.int64(codes[first]) | np.int64(codes[first + 1]) << 4
                byte |= (nibbles & MASKS[bits, pair, plane]) << SHIFTS[bits, pair, plane]
            target[(plane * columns + column) * place.byte_stride] = byte
