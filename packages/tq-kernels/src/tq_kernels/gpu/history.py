"""Decodes a range of one sequence's history, for attention kernels that cannot read codes."""

import triton
import triton.language as tl

from tq_kernels.gpu.arithmetic import (
    precise_dot,
    saturating_cast,
    split_bfloat16,
)
from tq_kernels.gpu.lookup import levels, parts_of
from tq_kernels.gpu.memory import (
    PAGE_TOKENS,
    RUN,
    CodecTensors,
    ExactPool,
    PagePool,
    Sequences,
    StridedTensor,
    placement,
    row_at,
    token_at,
)
from tq_kernels.gpu.page_loads import PageSlots, load_planes, load_scales

READ_ENTRIES = tl.constexpr(64)


@triton.jit(do_not_specialize=["page_table_stride", "seq", "low", "high"])
def read_history(
    out: StridedTensor,
    keys: CodecTensors,
    values: CodecTensors,
    pages: PagePool,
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
    """Fills `out` with the tokens at positions `low` up to `high`, from pages and exact pools.

    The grid is (pages, KV heads, runs of `READ_ENTRIES` entries of the key and then the value).
    """
    column, head = low // PAGE_TOKENS + tl.program_id(0), tl.program_id(1)
    position = column * PAGE_TOKENS + tl.arange(0, PAGE_TOKENS)
    valid = (position >= low) & (position < high)
    exact_start = tl.load(sequences.exact_starts + seq)
    older = position < exact_start
    is_recent, is_sink = valid & ~older, valid & older & (position < sequences.num_sinks)
    is_coded = valid & older & ~is_sink
    copies = (
        (token_at(recent, seq, head, position, is_recent, exact_start), is_recent),
        (token_at(sinks, seq, head, position, is_sink, 0), is_sink),
    )
    block = tl.load(page_table + seq.to(tl.int64) * page_table_stride + column).to(tl.int64)
    page = pages.data + block * pages.block_stride + head.to(tl.int64) * pages.head_stride
    target = row_at(out, position - low, head)
    first = tl.program_id(2) * READ_ENTRIES
    if first < KEYS.dim:
        _read_vectors(target, first, page, is_coded, copies, keys, head, KEYS, PTX)
    elif VALUES.offset > 0:
        first -= tl.cdiv(KEYS.dim, READ_ENTRIES) * READ_ENTRIES
        _read_vectors(target, first, page, is_coded, copies, values, head, VALUES, PTX)


@triton.jit
def _read_vectors(
    target: tl.tensor,
    first: tl.tensor,
    page: tl.tensor,
    is_coded: tl.tensor,
    copies: tl.tuple,
    codec: CodecTensors,
    head: tl.tensor,
    LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Writes one run of entries of a page's keys or values: copied if exact, else decoded."""
    entries = first + tl.arange(0, READ_ENTRIES)[None, :]
    in_bounds, pointers = entries < LAYOUT.dim, target[:, None] + LAYOUT.offset + entries
    for i in tl.static_range(2):
        source, kept = copies[i]
        mask = kept[:, None] & in_bounds
        tl.store(pointers, tl.load(source[:, None] + LAYOUT.offset + entries, mask), mask)
    if tl.max(is_coded.to(tl.int32)) > 0:
        vectors = tl.zeros((PAGE_TOKENS, READ_ENTRIES), tl.float32)
        vectors += tl.load(codec.mean + head * LAYOUT.dim + entries, in_bounds, 0)
        synthesis = codec.synthesis + head * LAYOUT.width * LAYOUT.dim + entries
        for s in tl.static_range(len(LAYOUT.placements)):
            vectors += _decode(page, synthesis, in_bounds, LAYOUT.dim, placement(LAYOUT, s), PTX)
        tl.store(
            pointers,
            saturating_cast(vectors, target.dtype.element_ty),
            is_coded[:, None] & in_bounds,
        )


@triton.jit
def _decode(
    page: tl.tensor,
    synthesis: tl.tensor,
    in_bounds: tl.tensor,
    DIM: tl.constexpr,
    PLACE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Returns one segment's contribution to a page's vectors.

    Levels are exact in bfloat16, but the synthesis matrix needs two bfloat16 terms.
    """
    PARTS: tl.constexpr = parts_of(PLACE.bits)
    slots = tl.arange(0, PAGE_TOKENS)
    acc = tl.zeros((PAGE_TOKENS, READ_ENTRIES), tl.float32)
    for first in tl.range(0, PLACE.width // PARTS, RUN, num_stages=1):
        columns = first + tl.arange(0, RUN)
        in_segment = columns < PLACE.width // PARTS
        planes = load_planes(
            page, PageSlots(0, slots[:, None]), columns[None, :], in_segment[None, :], PLACE
        )
        parts = levels(planes, PLACE.bits, tl.bfloat16, PTX)
        for part in tl.static_range(PARTS):
            rows = (PLACE.start + columns * PARTS + part)[:, None]
            directions = tl.load(synthesis + rows * DIM, in_segment[:, None] & in_bounds, 0)
            acc = precise_dot((parts[part],), split_bfloat16(directions), acc)
    return acc * load_scales(page, PageSlots(0, slots), PLACE)[:, None]
