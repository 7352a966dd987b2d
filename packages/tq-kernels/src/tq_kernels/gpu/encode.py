"""Encodes the queued tokens of many layers in one launch: centre, map, round and pack.

A program takes one segment of one KV head for a block of tokens. It learns the segment's shape and
bits from a record in memory, so one compiled kernel serves layers of every width.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tq_kernels import layout, tables
from tq_kernels.gpu.arithmetic import (
    join_interleaved,
    precise_dot,
    split_bfloat16,
    split_interleaved,
)
from tq_kernels.gpu.lookup import mask_of, parts_of, planes_of, shift_of
from tq_kernels.gpu.memory import PAGE_TOKENS, RUN, issue_loads_together, load_fields
from tq_kernels.gpu.staging import ENTRY_FIELDS, QueueEntry

_NEAREST_OFFSET = tl.constexpr(tables.NEAREST_OFFSET)
_MAX_BITS = tl.constexpr(max(layout.FIELDS))


class SegmentRecord(NamedTuple):
    """Describes one segment to the encoder. On the device the fields are int64."""

    mean: Any
    analysis: Any
    probe: Any
    feedback: Any
    """These four are addresses in the codec's tensors, where the segment starts in head 0."""
    codec_dim: Any
    codec_width: Any
    first_input: Any
    num_inputs: Any
    """The segment depends on `num_inputs` entries of a staged vector, from `first_input`."""
    token_dim: Any
    num_kv_heads: Any
    width: Any
    bits: Any
    is_dithered: Any
    pages: Any
    block_stride: Any
    head_stride: Any
    offset: Any
    token_stride: Any
    byte_stride: Any
    scale_offset: Any
    """These four are in bytes within a page, as in a `Placement`."""


_RECORD_FIELDS = tl.constexpr(len(SegmentRecord._fields))


class RoundingTables(NamedTuple):
    """Holds the arrays of `tq_kernels.tables` on the device."""

    nearest_code: Any
    nearest_level: Any
    target_rms: Any
    dither: Any


@triton.jit(do_not_specialize=["num_segments"])
def encode_queue(
    queue: tl.tensor,
    rounding: RoundingTables,
    num_segments: tl.tensor,
    DTYPE: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Encodes one segment of one KV head for a block of tokens, as `ShapedCodec.encode` does.

    The grid is (blocks of tokens, KV heads, queue entries times `num_segments`).
    """
    first_token, head = tl.program_id(0) * TOKENS, tl.program_id(1)
    entry_ptr = queue + tl.program_id(2) // num_segments * ENTRY_FIELDS
    entry = QueueEntry(*load_fields(entry_ptr, ENTRY_FIELDS))
    record_ptr = (
        _pointer(entry.segments, tl.int64) + tl.program_id(2) % num_segments * _RECORD_FIELDS
    )
    segment = SegmentRecord(*load_fields(record_ptr, _RECORD_FIELDS))
    issue_loads_together()
    if (first_token >= entry.num_tokens) | (head >= segment.num_kv_heads):
        return
    token = first_token + tl.arange(0, TOKENS)
    valid, bits, width = token < entry.num_tokens, segment.bits.to(tl.int32), _size(segment.width)

    is_dithered = valid & (segment.is_dithered != 0)
    page_slot = tl.load(_pointer(entry.slots, tl.int64) + token, valid, 0) % PAGE_TOKENS
    target_rms = tl.load(rounding.target_rms + bits)
    COPIES: tl.constexpr = THREADS // TOKENS
    copy = tl.arange(0, THREADS)
    is_writer = (first_token + copy // COPIES < entry.num_tokens) & (copy % COPIES == 0)
    slot = tl.load(_pointer(entry.slots, tl.int64) + first_token + copy // COPIES, is_writer, 0)
    page = segment.pages.to(tl.pointer_type(tl.uint8)) + head * segment.head_stride
    page += slot // PAGE_TOKENS * segment.block_stride
    first_byte = page + segment.offset + slot % PAGE_TOKENS * segment.token_stride
    scales = page + segment.scale_offset + slot % PAGE_TOKENS * 4

    vector = (token * segment.num_kv_heads + head) * _size(segment.token_dim)
    inputs = _pointer(entry.vectors, DTYPE) + vector + _size(segment.first_input)
    pending, probe = _analyse(inputs, valid, segment, head, WIDTH)
    target_product = tl.sum(probe * pending, 1)
    rms = tl.sqrt(tl.sum(pending * pending, 1) / width)
    target_rms *= tl.load(rounding.dither + page_slot, is_dithered, 1)
    pending *= (target_rms / tl.where(rms > 0, rms, 1))[:, None]

    # Within a run coordinates are rounded one by one. A product then takes each error from its own
    # coordinate and feeds it to the later ones, so that `pending` ends up as the levels.
    stride = _size(segment.codec_width)
    feedback = _pointer(segment.feedback, tl.float32) + head * stride * stride
    feedback_rows = _load_feedback(feedback, 0, stride, width, WIDTH)
    for first in tl.range(0, width, RUN, num_stages=1, disable_licm=True):
        run_feedback = feedback + first * stride + first
        codes, errors = _round_run(
            _run_at(pending, first), run_feedback, stride, rounding, bits, COPIES
        )
        diagonal = first + tl.arange(0, RUN)[:, None] == tl.arange(0, WIDTH)[None, :]
        propagation = split_bfloat16(tl.where(diagonal, 1, feedback_rows))
        pending = precise_dot(split_bfloat16(-errors), propagation, pending)
        feedback_rows = _load_feedback(feedback, first + RUN, stride, width, WIDTH)
        for BITS in tl.static_range(1, _MAX_BITS + 1):
            if bits == BITS:
                _pack(codes, first_byte, is_writer, first, segment, BITS)

    rounded_product = tl.sum(probe * pending, 1)
    scale = tl.where(
        rounded_product == 0, 0, target_product / tl.where(rounded_product == 0, 1, rounded_product)
    )
    scale = tl.broadcast_to(scale[:, None], (TOKENS, COPIES)).reshape(THREADS)
    tl.store(scales.to(tl.pointer_type(tl.bfloat16)), scale.to(tl.bfloat16), is_writer)


@triton.jit
def _pointer(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Casts an address to a pointer, declaring the alignment that allows 16-byte loads."""
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def _size(field: tl.tensor) -> tl.tensor:
    """Returns a count of entries, in a form that shows the compiler that `RUN` divides it."""
    return field.to(tl.int32) // RUN * RUN


@triton.jit
def _analyse(
    inputs: tl.tensor,
    valid: tl.tensor,
    segment: SegmentRecord,
    head: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the centred vectors times the codec's `analysis`, and times its `probe`."""
    run, columns = tl.arange(0, RUN), tl.arange(0, WIDTH)[None, :]
    in_bounds = columns < _size(segment.width)
    target = tl.zeros((valid.shape[0], WIDTH), tl.float32)
    probe = tl.zeros_like(target)
    for first in range(0, _size(segment.num_inputs), RUN):
        entry = head * _size(segment.codec_dim) + first + run
        vectors = tl.load(inputs[:, None] + first + run[None, :], valid[:, None], 0).to(tl.float32)
        mean = tl.load(_pointer(segment.mean, tl.float32) + entry)
        offsets = entry[:, None] * _size(segment.codec_width) + columns
        analysis = tl.load(_pointer(segment.analysis, tl.float32) + offsets, in_bounds, 0)
        directions = tl.load(_pointer(segment.probe, tl.float32) + offsets, in_bounds, 0)
        centred = split_bfloat16(vectors - mean[None, :])
        target = precise_dot(centred, split_bfloat16(analysis), target)
        probe = precise_dot(centred, split_bfloat16(directions), probe)
    return target, probe


@triton.jit
def _load_feedback(
    feedback: tl.tensor, first: tl.tensor, stride: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Loads the feedback matrix's rows for the run at `first`, from column `first` on."""
    rows, columns = first + tl.arange(0, RUN)[:, None], tl.arange(0, WIDTH)[None, :]
    return tl.load(feedback + rows * stride + columns, (columns >= first) & (columns < width), 0)


@triton.jit
def _run_at(x: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Returns `x[:, first : first + RUN]`."""
    runs = tl.reshape(x, (x.shape[0], x.shape[1] // RUN, RUN))
    chosen = tl.arange(0, x.shape[1] // RUN)[None, :, None] == first // RUN
    return tl.sum(tl.where(chosen, runs, 0), 1)


@triton.jit
def _round_run(
    run: tl.tensor,
    feedback: tl.tensor,
    stride: tl.tensor,
    rounding: RoundingTables,
    bits: tl.tensor,
    COPIES: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """Rounds one run, and returns each coordinate's codes and the errors `[tokens, RUN]`.

    Each token is repeated `COPIES` times, to make as many as there are threads. Triton then gives
    each thread a whole run, and no step of the recurrence crosses threads.
    """
    TOKENS: tl.constexpr = run.shape[0]
    copies = tl.broadcast_to(run[:, None, :], (TOKENS, COPIES, RUN)).reshape(TOKENS * COPIES, RUN)
    columns, codes, errors = split_interleaved(copies, RUN), (), ()
    for i in tl.static_range(RUN):
        if COPIES > 8 and i % 4 == 3:
            tl.debug_barrier()  # Loading all of the feedback early would take too many registers.
        x = columns[i].reshape(TOKENS * COPIES)
        for j in tl.static_range(i):
            x -= errors[j] * tl.load(feedback + j * stride + i)
        # The clamp sends a NaN to the table's first cell.
        cell = tl.minimum(tl.maximum(2 * x + _NEAREST_OFFSET, 0), 2 * _NEAREST_OFFSET - 1).to(
            tl.uint32
        )
        errors += (x - tl.load(rounding.nearest_level + bits * 2 * _NEAREST_OFFSET + cell),)
        codes += (tl.load(rounding.nearest_code + bits * 2 * _NEAREST_OFFSET + cell).to(tl.int32),)
    return codes, tl.max(join_interleaved(errors).reshape(TOKENS, COPIES, RUN), 1)


@triton.jit
def _pack(
    codes: tl.tuple,
    first_byte: tl.tensor,
    valid: tl.tensor,
    first: tl.tensor,
    segment: SegmentRecord,
    BITS: tl.constexpr,
) -> None:
    """Packs and stores the codes of the run that starts at coordinate `first`."""
    PARTS: tl.constexpr = parts_of(BITS)
    for plane in tl.static_range(planes_of(BITS)):
        for column in tl.static_range(RUN // PARTS):
            byte = tl.zeros_like(codes[0])
            for pair in tl.static_range(PARTS // 2):
                nibbles = (
                    codes[column * PARTS + 2 * pair] | codes[column * PARTS + 2 * pair + 1] << 4
                )
                byte |= (nibbles & mask_of(BITS, pair, plane)) << shift_of(BITS, pair, plane)
            index = (plane * _size(segment.width) + first) // PARTS + column
            tl.store(
                first_byte + index * segment.byte_stride.to(tl.int32), byte.to(tl.uint8), valid
            )
