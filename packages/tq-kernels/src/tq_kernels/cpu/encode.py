"""The fused store: centre, map, round with feedback, pack, and copy the exact tokens."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import float32, uint8, uint16

from tq_kernels.cpu import memory
from tq_kernels.cpu.linear import add_product, add_scaled, dot, fill_zeros
from tq_kernels.cpu.memory import BFLOAT16, Pool, Rows, Side, Step
from tq_kernels.cpu.simd import Pointer, jit, load, pointer, save
from tq_kernels.cpu.threads import Kernel, job_at, job_type, launcher, take_seat, take_ticket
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


class _Scratch(NamedTuple):
    address: int
    stride: int


class _Encoder(NamedTuple):
    analysis: int
    feedback: int
    probe: int


class _Job(NamedTuple):
    scratch: _Scratch
    key_encoder: _Encoder
    value_encoder: _Encoder
    key: Rows
    value: Rows
    step: Step
    keys: Side
    values: Side
    pages: Pool
    recent: Pool
    sinks: Pool


_JOB = job_type(_Job)


def _encoder(codec: Any) -> _Encoder:
    return _Encoder(codec.analysis.data_ptr(), codec.feedback.data_ptr(), codec.probe.data_ptr())


@launcher
def store(key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch) -> None:
    threads, described = torch.get_num_threads(), memory.describe(cache, batch)
    longest = max(max(side.dim, side.width) for side in described[1:3])
    share = _SCRATCH_VECTORS * longest
    scratch = memory.empty(threads * share)
    job = (
        _Scratch(scratch.data_ptr(), share),
        _encoder(cache.keys),
        _encoder(cache.values),
        memory.rows(key),
        memory.rows(value),
        *described,
    )
    _store(job, threads)


def _store_tasks(address: Pointer) -> None:
    """A task is one head's tokens in one page, because neighbours' values share cache lines."""
    job = job_at(address, _JOB)
    scratch = pointer(job.scratch.address, float32) + take_seat(job) * job.scratch.stride
    ticket, task = take_ticket(job), 0
    for head in range(job.step.num_kv_heads):
        for seq in range(job.step.num_seqs):
            row, start, count = memory.new_tokens(job.step, seq)
            position, end = start, start + count
            while position < end:
                stop = min(end, (position // PAGE_TOKENS + 1) * PAGE_TOKENS)
                if task == ticket:
                    for own in range(position, stop):
                        _store_token(job, seq, head, row + own - start, own, end, scratch)
                    ticket = take_ticket(job)
                position, task = stop, task + 1


_store = Kernel(_store_tasks, _Job)


@jit
def _store_token(
    job: _Job, seq: int, head: int, row: int, position: int, end: int, scratch: Pointer
) -> None:
    k, v = memory.row_at(job.key, row, head), memory.row_at(job.value, row, head)
    page = memory.block_at(job.pages, seq, head, position // PAGE_TOKENS)
    slot, dtype, offset = position % PAGE_TOKENS, job.step.dtype, job.step.value_offset
    _encode(k, dtype, job.keys, job.key_encoder, head, page, slot, scratch)
    if offset:
        _encode(v, dtype, job.values, job.value_encoder, head, page, slot, scratch)
    for pool, kept in (
        (job.recent, end - position <= job.recent.columns * job.recent.block_tokens),
        (job.sinks, position < job.step.num_sinks),
    ):
        if kept:
            target = memory.token_at(pool, seq, head, position)
            _copy(target, k, job.keys.dim * job.step.itemsize)
            if offset:
                _copy(target + offset, v, job.values.dim * job.step.itemsize)


@jit
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(0, count, 32):
        save(target + i, load(source + i, 32))


@jit
def _encode(
    source: Pointer,
    dtype: int,
    side: Side,
    encoder: _Encoder,
    head: int,
    page: Pointer,
    slot: int,
    scratch: Pointer,
) -> None:
    dim, width = side.dim, side.width
    centred, target, probe = scratch, scratch + dim, scratch + (dim + width)
    codes = pointer(probe + width, uint8)
    memory.read_floats(centred, source, dim, dtype)
    add_scaled(centred, pointer(side.mean, float32) + head * dim, float32(-1), dim)
    fill_zeros(target, 2 * width)
    add_product(
        target, centred, pointer(encoder.analysis, float32) + head * dim * width, dim, width
    )
    add_product(probe, centred, pointer(encoder.probe, float32) + head * dim * width, dim, width)
    for segment in range(side.num_segments):
        place = memory.placement(side, segment)
        first = place.start
        feedback = pointer(encoder.feedback, float32) + ((head * width + first) * width + first)
        centred[0] = _round(target + first, probe + first, feedback, width, place, codes)
        memory.write_floats(pointer(centred, uint8), centred, np.int64(16), np.int64(BFLOAT16))
        scales = pointer(page + place.scale_offset, uint16)
        scales[2 * slot + place.scale_half] = pointer(centred, uint16)[0]
        _pack(codes, place, page + (place.offset + slot * place.token_stride))


@jit
def _round(
    pending: Pointer,
    probe: Pointer,
    feedback: Pointer,
    stride: int,
    place: Placement,
    codes: Pointer,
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
