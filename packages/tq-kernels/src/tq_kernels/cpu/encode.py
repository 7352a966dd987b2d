"""Implements the fused store: centre, map, round with feedback, pack, and copy exact tokens."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import float32, uint8, uint16

from tq_kernels.cpu import memory
from tq_kernels.cpu.linear import add_product, add_scaled, dot, fill_zeros
from tq_kernels.cpu.memory import BFLOAT16, CodecView, PoolView, StepView, TensorView
from tq_kernels.cpu.simd import Pointer, jit, load, pointer, save
from tq_kernels.cpu.threads import (
    ParallelKernel,
    job_at,
    job_type,
    next_task_index,
    next_thread_index,
    runs_eagerly,
)
from tq_kernels.layout import PAGE_TOKENS, Placement
from tq_kernels.paged import Batch, LayerCache
from tq_kernels.tables import (
    DITHER,
    MASKS,
    NEAREST_CODE,
    NEAREST_LEVEL,
    NEAREST_OFFSET,
    PARTS,
    PLANES,
    SHIFTS,
    TARGET_RMS,
)

_SCRATCH_VECTORS = 4


class _ScratchView(NamedTuple):
    address: int
    stride: int


class _EncoderView(NamedTuple):
    analysis: int
    feedback: int
    probe: int


class _StoreJob(NamedTuple):
    scratch: _ScratchView
    key_encoder: _EncoderView
    value_encoder: _EncoderView
    key: TensorView
    value: TensorView
    step: StepView
    keys: CodecView
    values: CodecView
    pages: PoolView
    recent: PoolView
    sinks: PoolView


_JOB = job_type(_StoreJob)


def _encoder_view(codec: Any) -> _EncoderView:
    return _EncoderView(
        codec.analysis.data_ptr(), codec.feedback.data_ptr(), codec.probe.data_ptr()
    )


@runs_eagerly
def store(key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch) -> None:
    step, keys, values, pages, recent, sinks = memory.describe(cache, batch)
    num_threads = torch.get_num_threads()
    floats_per_thread = _SCRATCH_VECTORS * max(keys.dim, keys.width, values.dim, values.width)
    scratch = memory.empty(num_threads * floats_per_thread)
    job = _StoreJob(
        _ScratchView(scratch.data_ptr(), floats_per_thread),
        _encoder_view(cache.keys),
        _encoder_view(cache.values),
        memory.tensor_view(key),
        memory.tensor_view(value),
        step,
        keys,
        values,
        pages,
        recent,
        sinks,
    )
    _store(job, num_threads)


def _store_tasks(address: Pointer) -> None:
    """Runs on every thread, and stores the tasks that it claims.

    A task is one head's tokens in one page, because neighbouring tokens' values share cache lines.
    """
    job = job_at(address, _JOB)
    scratch = pointer(job.scratch.address, float32) + next_thread_index(job) * job.scratch.stride
    claimed, task = next_task_index(job), 0
    for head in range(job.step.num_kv_heads):
        for seq in range(job.step.num_seqs):
            row, start, count = memory.new_tokens(job.step, seq)
            position, end = start, start + count
            while position < end:
                stop = min(end, (position // PAGE_TOKENS + 1) * PAGE_TOKENS)
                if task == claimed:
                    for current in range(position, stop):
                        _store_token(job, seq, head, row + current - start, current, end, scratch)
                    claimed = next_task_index(job)
                position, task = stop, task + 1


_store = ParallelKernel(_store_tasks, _StoreJob)


@jit
def _store_token(
    job: _StoreJob, seq: int, head: int, row: int, position: int, end: int, scratch: Pointer
) -> None:
    key, value = memory.row_at(job.key, row, head), memory.row_at(job.value, row, head)
    page = memory.block_at(job.pages, seq, head, position // PAGE_TOKENS)
    slot, dtype, value_offset = position % PAGE_TOKENS, job.step.dtype, job.step.value_offset
    # With MLA there is no separate value, because the key holds it.
    key_dither = float32(1) if value_offset else DITHER[slot]
    _encode(key, dtype, job.keys, job.key_encoder, head, page, slot, key_dither, scratch)
    if value_offset:
        _encode(
            value, dtype, job.values, job.value_encoder, head, page, slot, DITHER[slot], scratch
        )
    for pool, kept in (
        (job.recent, end - position <= job.recent.columns * job.recent.block_tokens),
        (job.sinks, position < job.step.num_sinks),
    ):
        if kept:
            target = memory.token_at(pool, seq, head, position)
            _copy(target, key, job.keys.dim * job.step.itemsize)
            if value_offset:
                _copy(target + value_offset, value, job.values.dim * job.step.itemsize)


@jit
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(0, count, 32):
        save(target + i, load(source + i, 32))


@jit
def _encode(
    source: Pointer,
    dtype: int,
    codec: CodecView,
    encoder: _EncoderView,
    head: int,
    page: Pointer,
    slot: int,
    dither: float,
    scratch: Pointer,
) -> None:
    """Encodes one vector into token `slot` of `page`, as `ShapedCodec.encode` does."""
    dim, width = codec.dim, codec.width
    centred, target, probe = scratch, scratch + dim, scratch + (dim + width)
    codes = pointer(probe + width, uint8)
    memory.read_floats(centred, source, dim, dtype)
    add_scaled(centred, pointer(codec.mean, float32) + head * dim, float32(-1), dim)
    fill_zeros(target, 2 * width)
    add_product(
        target, centred, pointer(encoder.analysis, float32) + head * dim * width, dim, width
    )
    add_product(probe, centred, pointer(encoder.probe, float32) + head * dim * width, dim, width)
    for segment in range(codec.num_segments):
        place = memory.placement(codec, segment)
        first = place.start
        feedback = pointer(encoder.feedback, float32) + ((head * width + first) * width + first)
        centred[0] = _round(target + first, probe + first, feedback, width, place, dither, codes)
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
    dither: float,
    codes: Pointer,
) -> float:
    """Fills `codes` and returns the scale. `pending` starts as the target and is overwritten."""
    width, bits = place.width, place.bits
    target_product, rounded_product = dot(probe, pending, width), float32(0)
    rms = float32(math.sqrt(dot(pending, pending, width) / width))
    gain = TARGET_RMS[bits] * dither / rms if rms > 0 else float32(0)
    for i in range(width):
        pending[i] *= gain
    for i in range(width):
        cell = float32(2) * pending[i] + float32(NEAREST_OFFSET)
        nearest = int(min(cell, float32(2 * NEAREST_OFFSET - 1))) if cell > 0 else 0
        level, codes[i] = NEAREST_LEVEL[bits, nearest], NEAREST_CODE[bits, nearest]
        rounded_product += probe[i] * level
        done = i // 16 * 16
        add_scaled(pending + done, feedback + (i * stride + done), level - pending[i], width - done)
    return target_product / rounded_product if rounded_product != 0 else float32(0)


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
