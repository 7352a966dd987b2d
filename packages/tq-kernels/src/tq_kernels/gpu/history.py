"""A range of one sequence's history as exact tokens, for kernels that cannot read codes."""

import triton
import triton.language as tl

from tq_kernels.gpu.arithmetic import (
    precise_dot,
    saturated,
    split_bfloat16,
)
from tq_kernels.gpu.coded import Slots, load_planes, load_scales
from tq_kernels.gpu.lookup import levels, parts_of
from tq_kernels.gpu.memory import (
    PAGE_TOKENS,
    RUN,
    ExactPool,
    Maps,
    Pages,
    Rows,
    Sequences,
    placement,
    row_at,
    token_at,
)

READ_ENTRIES = tl.constexpr(64)


@triton.jit(do_not_specialize=["page_table_stride", "seq", "low", "high"])
def read_history(
    out: Rows,
    keys: Maps,
    values: Maps,
    pages: Pages,
    recent: ExactPool,
    sinks: ExactPool,
    sequences: Sequences,
    page_table: tl.tensor,
    page_table_stride: tl.tensor,
    seq: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Grid: pages; KV heads; runs of `READ_ENTRIES` of the key, then of the value."""
    column, head = low // PAGE_TOKENS + tl.program_id(0), tl.program_id(1)
    position = column * PAGE_TOKENS + tl.arange(0, PAGE_TOKENS)
    live = (position >= low) & (position < high)
    exact_start = tl.load(sequences.exact_starts + seq)
    older = position < exact_start
    is_recent, is_sink = live & ~older, live & older & (position < sequences.num_sinks)
    is_coded = live & older & ~is_sink
    copies = (
        (token_at(recent, seq, head, position, is_recent, exact_start), is_recent),
        (token_at(sinks, seq, head, position, is_sink, 0), is_sink),
    )
    block = tl.load(page_table + seq.to(tl.int64) * page_table_stride + column).to(tl.int64)
    page = pages.data + block * pages.block_stride + head.to(tl.int64) * pages.head_stride
    target = row_at(out, position - low, head)
    first = tl.program_id(2) * READ_ENTRIES
    if first < KEYS.dim:
        _read_side(target, first, page, is_coded, copies, keys, head, KEYS, PTX)
    elif VALUES.offset > 0:
        first -= tl.cdiv(KEYS.dim, READ_ENTRIES) * READ_ENTRIES
        _read_side(target, first, page, is_coded, copies, values, head, VALUES, PTX)


@triton.jit
def _read_side(
    target: tl.tensor,
    first: tl.tensor,
    page: tl.tensor,
    is_coded: tl.tensor,
    copies: tl.tuple,
    maps: Maps,
    head: tl.tensor,
    SIDE: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    entries = first + tl.arange(0, READ_ENTRIES)[None, :]
    real, places = entries < SIDE.dim, target[:, None] + SIDE.offset + entries
    for i in tl.static_range(2):
        source, kept = copies[i]
        mask = kept[:, None] & real
        tl.store(places, tl.load(source[:, None] + SIDE.offset + entries, mask), mask)
    if tl.max(is_coded.to(tl.int32)) > 0:
        vectors = tl.zeros((PAGE_TOKENS, READ_ENTRIES), tl.float32)
        vectors += tl.load(maps.mean + head * SIDE.dim + entries, real, 0)
        synthesis = maps.synthesis + head * SIDE.width * SIDE.dim + entries
        for s in tl.static_range(len(SIDE.placements)):
            vectors += _decode(page, synthesis, real, SIDE.dim, placement(SIDE, s), PTX)
        tl.store(places, saturated(vectors, target.dtype.element_ty), is_coded[:, None] & real)


@triton.jit
def _decode(
    page: tl.tensor,
    synthesis: tl.tensor,
    real: tl.tensor,
    DIM: tl.constexpr,
    PLACE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """One segment's share of a page's vectors. Levels are exact in bfloat16; the map takes two."""
    PARTS: tl.constexpr = parts_of(PLACE.bits)
    slots = tl.arange(0, PAGE_TOKENS)
    total = tl.zeros((PAGE_TOKENS, READ_ENTRIES), tl.float32)
    for first in tl.range(0, PLACE.width // PARTS, RUN, num_stages=1):
        columns = first + tl.arange(0, RUN)
        inside = columns < PLACE.width // PARTS
        planes = load_planes(
            page, Slots(0, slots[:, None]), columns[None, :], inside[None, :], PLACE
        )
        parts = levels(planes, PLACE.bits, tl.bfloat16, PTX)
        for part in tl.static_range(PARTS):
            rows = (PLACE.start + columns * PARTS + part)[:, None]
            directions = tl.load(synthesis + rows * DIM, inside[:, None] & real, 0)
            total = precise_dot((parts[part],), split_bfloat16(directions), total)
    return total * load_scales(page, Slots(0, slots), PLACE)[:, None]
