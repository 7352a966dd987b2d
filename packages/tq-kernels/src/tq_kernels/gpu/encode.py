"""The fused store: centre, map, round with feedback, pack, and copy the exact tokens."""

import triton
import triton.language as tl

from tq_kernels import tables
from tq_kernels.gpu.lookup import field_of, parts_of, planes_of, target_rms_of
from tq_kernels.gpu.memory import (
    PAGE_TOKENS,
    RUN,
    Encoder,
    Exact,
    Pages,
    Rows,
    Sequences,
    load_vectors,
    padded,
    placement,
    row_at,
    token_at,
)

TOKENS = tl.constexpr(16)
_REACH = tl.constexpr(tables.REACH)


@triton.jit
def store_tokens(
    key: Rows,
    value: Rows,
    keys: Encoder,
    values: Encoder,
    pages: Pages,
    recent: Exact,
    sinks: Exact,
    sequences: Sequences,
    nearest: tl.tensor,
    page_table_stride: tl.tensor,
    num_seqs: tl.tensor,
    side: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Store keys (`side` 0) or values of one head and `TOKENS` tokens, from any sequences."""
    token, head = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
    number = token + tl.load(sequences.query_starts)
    live = number < tl.load(sequences.query_starts + num_seqs)
    if tl.max(live.to(tl.int32)) == 0:
        return
    seq = _owner(sequences.query_starts, number, num_seqs)
    newer = tl.load(sequences.query_starts + seq + 1) - number
    position = tl.load(sequences.seq_lens + seq) - newer

    column = seq.to(tl.int64) * page_table_stride + position // PAGE_TOKENS
    block = tl.load(pages.table + column, live, 0).to(tl.int64)
    page = pages.data + block * pages.block_stride + head.to(tl.int64) * pages.head_stride
    slot = position % PAGE_TOKENS
    is_recent = live & (newer <= recent.columns * recent.block_tokens)
    is_sink = live & (position < sequences.num_sinks)
    copies = (
        (token_at(recent, seq, head, position, is_recent), is_recent),
        (token_at(sinks, seq, head, position, is_sink), is_sink),
    )
    if side == 0:
        _copy(row_at(key, token, head), live, copies, 0, KEYS.dim)
        _encode(row_at(key, token, head), live, keys, head, page, slot, nearest, KEYS)
    elif VALUES.offset > 0:
        _copy(row_at(value, token, head), live, copies, VALUES.offset, VALUES.dim)
        _encode(row_at(value, token, head), live, values, head, page, slot, nearest, VALUES)


@triton.jit
def _owner(starts: tl.tensor, number: tl.tensor, count: tl.tensor) -> tl.tensor:
    """By bisection, the last of `count` sequences to start at or before each `number`."""
    low, remaining = tl.zeros_like(number), count
    while remaining > 1:
        middle = low + remaining // 2
        low = tl.where(tl.load(starts + middle) <= number, middle, low)
        remaining -= remaining // 2
    return low


@triton.jit
def _copy(
    source: tl.tensor, live: tl.tensor, copies: tl.tuple, OFFSET: tl.constexpr, DIM: tl.constexpr
) -> None:
    vectors, entries = load_vectors(source, live, DIM), tl.arange(0, padded(DIM))[None, :]
    for i in tl.static_range(2):
        target, kept = copies[i]
        tl.store(target[:, None] + OFFSET + entries, vectors, kept[:, None] & (entries < DIM))


@triton.jit
def _encode(
    source: tl.tensor,
    live: tl.tensor,
    maps: Encoder,
    head: tl.tensor,
    page: tl.tensor,
    slot: tl.tensor,
    nearest: tl.tensor,
    SIDE: tl.constexpr,
) -> None:
    for segment in tl.static_range(len(SIDE.placements)):
        _encode_segment(
            source, live, maps, head, page, slot, nearest, SIDE, placement(SIDE, segment)
        )


@triton.jit
def _encode_segment(
    source: tl.tensor,
    live: tl.tensor,
    maps: Encoder,
    head: tl.tensor,
    page: tl.tensor,
    slot: tl.tensor,
    nearest: tl.tensor,
    SIDE: tl.constexpr,
    PLACE: tl.constexpr,
) -> None:
    run, columns = tl.arange(0, RUN), tl.arange(0, padded(PLACE.width))[None, :]
    real = columns < PLACE.width
    pending = tl.zeros((live.shape[0], padded(PLACE.width)), tl.float32)
    probe = tl.zeros_like(pending)
    for first in range(0, SIDE.dim, RUN):
        entry = head * SIDE.dim + first + run
        centred = tl.load(source[:, None] + first + run[None, :], live[:, None], 0).to(tl.float32)
        centred -= tl.load(maps.mean + entry)[None, :]
        offsets = entry[:, None] * SIDE.width + PLACE.start + columns
        pending = tl.dot(centred, tl.load(maps.analysis + offsets, real, 0), pending, "tf32x3")
        probe = tl.dot(centred, tl.load(maps.probe + offsets, real, 0), probe, "tf32x3")

    wanted = tl.sum(probe * pending, 1)
    rms = tl.sqrt(tl.sum(pending * pending, 1) / PLACE.width)
    pending *= (target_rms_of(PLACE.bits) / tl.where(rms > 0, rms, 1))[:, None]
    achieved = tl.zeros_like(wanted)
    feedback = maps.feedback + (head * SIDE.width + PLACE.start) * SIDE.width + PLACE.start
    target = page + PLACE.offset + slot * PLACE.token_stride
    # Within a run coordinates are rounded one by one; a product carries the errors to the rest.
    for first in tl.range(0, PLACE.width, RUN, num_stages=1):
        own = feedback + first * SIDE.width + first
        codes, rounded, errors = _round(
            _run_at(pending, first), own, nearest, SIDE.width, PLACE.bits
        )
        achieved += tl.sum(rounded * _run_at(probe, first), 1)
        onward = tl.load(feedback + (first + run)[:, None] * SIDE.width + columns, real, 0)
        # Splitting the operands for tensor cores would take more registers than there are.
        pending = tl.dot(-errors, onward, pending, "ieee")
        _pack(codes, target, first, live, PLACE)

    scale = tl.where(achieved == 0, 0, wanted / tl.where(achieved == 0, 1, achieved))
    scales = (page + PLACE.scale_offset).to(tl.pointer_type(tl.bfloat16))
    tl.store(scales + 2 * slot + PLACE.scale_half, scale.to(tl.bfloat16), live)


@triton.jit
def _run_at(x: tl.tensor, first: tl.tensor) -> tl.tensor:
    """`x[:, first : first + RUN]`"""
    runs = tl.reshape(x, (x.shape[0], x.shape[1] // RUN, RUN))
    chosen = tl.arange(0, x.shape[1] // RUN)[None, :, None] == first // RUN
    return tl.sum(tl.where(chosen, runs, 0), 1)


@triton.jit
def _round(
    run: tl.tensor,
    feedback: tl.tensor,
    nearest: tl.tensor,
    STRIDE: tl.constexpr,
    BITS: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """The run is taken apart into columns, so that no step of the recurrence crosses threads."""
    columns = _unstack(run)
    codes, rounded, errors = (), (), ()
    for i in tl.static_range(RUN):
        x = columns[i]
        for j in tl.static_range(i):
            x -= errors[j] * tl.load(feedback + j * STRIDE + i)
        cell = 2 * x + _REACH
        cell = tl.where(cell > 0, tl.minimum(cell, 2 * _REACH - 1), 0).to(tl.int32)
        level = tl.load(nearest + (2 * BITS + 1) * 2 * _REACH + cell)
        codes += (tl.load(nearest + 2 * BITS * 2 * _REACH + cell).to(tl.int32),)
        rounded += (level,)
        errors += (x - level,)
    return codes, _stack(rounded), _stack(errors)


@triton.jit
def _unstack(run: tl.tensor) -> tl.tuple:
    pieces = (tl.reshape(run, (run.shape[0], 2, 2, 2, 2)),)
    for _ in tl.static_range(4):
        pieces = [tl.split(piece)[0] for piece in pieces] + [tl.split(piece)[1] for piece in pieces]
    return pieces


@triton.jit
def _stack(pieces: tl.tuple) -> tl.tensor:
    for level in tl.static_range(4):
        joined = ()
        for i in tl.static_range(8 >> level):
            joined += (tl.join(pieces[i], pieces[i + (8 >> level)]),)
        pieces = joined
    return tl.reshape(pieces[0], (pieces[0].shape[0], RUN))


@triton.jit
def _pack(
    codes: tl.tuple, target: tl.tensor, first: tl.tensor, live: tl.tensor, PLACE: tl.constexpr
) -> None:
    PARTS: tl.constexpr = parts_of(PLACE.bits)
    for plane in tl.static_range(planes_of(PLACE.bits)):
        for column in tl.static_range(RUN // PARTS):
            byte = tl.zeros_like(codes[0])
            for pair in tl.static_range(PARTS // 2):
                nibbles = (
                    codes[column * PARTS + 2 * pair] | codes[column * PARTS + 2 * pair + 1] << 4
                )
                kept = nibbles & field_of(PLACE.bits, pair, plane, 2)
                byte |= kept << field_of(PLACE.bits, pair, plane, 1)
            index = plane * (PLACE.width // PARTS) + first // PARTS + column
            tl.store(target + index * PLACE.byte_stride, byte.to(tl.uint8), live)
