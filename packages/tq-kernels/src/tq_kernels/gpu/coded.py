"""Split-KV attention over pages, on tensor cores.

A *row* is one query token with one query head. Tokens lie on the long side of each product and
rows on the short one, so that a decode step's few rows waste little. Each part of a segment gets a
product of its own, with the matching slice of the query: codes are never reordered.
"""

import triton
import triton.language as tl

from tq_kernels.gpu.lookup import levels, parts_of, planes_of
from tq_kernels.gpu.memory import (
    NO_SCORE,
    PAGE_TOKENS,
    RUN,
    Maps,
    Pages,
    Rows,
    Sequences,
    new_tokens,
    padded,
    row_at,
    split_pages,
)


@triton.jit(do_not_specialize=["num_rows"])
def map_queries(
    query: Rows,
    keys: Maps,
    mapped: tl.tensor,
    offsets: tl.tensor,
    scale: tl.tensor,
    num_rows: tl.tensor,
    KEYS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fill `mapped [tokens, heads, width]`, and `offsets` with what the keys' mean adds to a score.

    Grid: blocks of rows; KV heads; runs of columns.
    """
    row, kv_head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    token, head, live = row // GROUP, kv_head * GROUP + row % GROUP, row < num_rows
    queries = row_at(query, token, head)[:, None] + tl.arange(0, RUN)[None, :]
    directions = (
        keys.synthesis + (kv_head * KEYS.width + columns) * KEYS.dim + tl.arange(0, RUN)[:, None]
    )
    result = tl.zeros((ROWS, COLUMNS), tl.float32)
    offset = tl.zeros((ROWS, RUN), tl.float32)
    for first in range(0, KEYS.dim, RUN):
        run = tl.load(queries + first, live[:, None], 0).to(tl.float32)
        result = tl.dot(run, tl.load(directions + first, columns < KEYS.width, 0), result, "tf32x3")
        offset += run * tl.load(keys.mean + kv_head * KEYS.dim + first + tl.arange(0, RUN)[None, :])
    index = token.to(tl.int64) * (tl.num_programs(1) * GROUP) + head
    target = mapped + index[:, None] * KEYS.width + columns
    tl.store(target, (result * scale).to(tl.bfloat16), live[:, None] & (columns < KEYS.width))
    tl.store(offsets + index, tl.sum(offset, 1) * scale, live & (tl.program_id(2) == 0))


@triton.jit(do_not_specialize=["page_table_stride", "splits"])
def attend_pages(
    mapped: tl.tensor,
    offsets: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    pages: Pages,
    sequences: Sequences,
    page_table_stride: tl.tensor,
    splits: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Fill `partials [tokens, heads, splits, width]` and their base-two `log_totals`.

    Grid: blocks of rows times splits; KV heads; sequences.
    """
    first_row, split = tl.program_id(0) // splits * ROWS, tl.program_id(0) % splits
    kv_head, seq = tl.program_id(1), tl.program_id(2)
    token, count = new_tokens(sequences, seq)
    share, active = split_pages(sequences, seq, splits)
    if (first_row >= count * GROUP) | (split >= active):
        return
    row = first_row + tl.arange(0, ROWS)
    live = row < count * GROUP
    index = (
        (token + row // GROUP).to(tl.int64) * tl.num_programs(1) + kv_head
    ) * GROUP + row % GROUP

    offset = tl.load(offsets + index, live, 0)
    queries, sums = (), ()
    for s in tl.static_range(len(KEYS.placements)):
        queries += (_load_parts(mapped + index * KEYS.width, live, KEYS.placements[s]),)
    for s in tl.static_range(len(VALUES.placements)):
        sums += (_zero_parts(VALUES.placements[s], ROWS),)
    peak, total = tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)

    end = tl.load(sequences.exact_starts + seq)
    length = (end - sequences.num_sinks).to(tl.uint32)
    TILES: tl.constexpr = PAGE_TOKENS // TILE
    last_tile = tl.minimum((split + 1) * share * TILES, tl.cdiv(end, TILE))
    table = pages.table + seq.to(tl.int64) * page_table_stride
    head_pages = pages.data + kv_head.to(tl.int64) * pages.head_stride
    lanes = tl.arange(0, TILE)
    for tile in range(split * share * TILES, last_tile):
        block = tl.load(table + tl.cast(tile, tl.uint32) // TILES)
        page = head_pages + block.to(tl.int64) * pages.block_stride
        slots = ((TILES - 1) & tile) * TILE + lanes
        # Unsigned, so that one comparison tests both ends.
        seen = (tile * TILE - sequences.num_sinks + lanes).to(tl.uint32) < length

        scores = _scores(page, slots, queries[0], KEYS.placements[0], PTX)
        for s in tl.static_range(1, len(KEYS.placements)):
            scores += _scores(page, slots, queries[s], KEYS.placements[s], PTX)
        scores = tl.where(seen[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        weights, decay = tl.exp2(scores - new_peak[None, :]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 0)
        added = ()
        for s in tl.static_range(len(VALUES.placements)):
            added += (_add(page, slots, seen, weights, decay, sums[s], VALUES.placements[s], PTX),)
        sums = added

    index, total = index * splits + split, tl.where(total == 0, 1, total)
    tl.store(log_totals + index, peak + tl.log2(total) + offset, live)
    for s in tl.static_range(len(VALUES.placements)):
        _store_parts(
            partials + index * VALUES.width, live, sums[s], 1 / total, VALUES.placements[s]
        )


@triton.jit
def _dot(codes: tl.tensor, by_row: tl.tensor, total: tl.tensor) -> tl.tensor:
    """With many rows the sides swap, so that each warp owns whole rows and their softmax."""
    if by_row.shape[1] >= 32:
        total = tl.dot(by_row.T, codes.T, total.T).T
    else:
        total = tl.dot(codes, by_row, total)
    return total


@triton.jit
def _columns(PLACE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A plane's byte columns, padded, and which of them exist."""
    COUNT: tl.constexpr = PLACE.width // parts_of(PLACE.bits)
    columns = tl.arange(0, padded(COUNT))
    return columns, columns < COUNT


@triton.jit
def _load_parts(vectors: tl.tensor, live: tl.tensor, PLACE: tl.constexpr) -> tl.tuple:
    columns, real = _columns(PLACE)
    first = vectors[None, :] + PLACE.start + columns[:, None] * parts_of(PLACE.bits)
    parts = ()
    for part in tl.static_range(parts_of(PLACE.bits)):
        parts += (tl.load(first + part, real[:, None] & live[None, :], 0),)
    return parts


@triton.jit
def _zero_parts(PLACE: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    parts = ()
    for _ in tl.static_range(parts_of(PLACE.bits)):
        parts += (tl.zeros((padded(PLACE.width // parts_of(PLACE.bits)), ROWS), tl.float32),)
    return parts


@triton.jit
def _store_parts(
    vectors: tl.tensor, live: tl.tensor, parts: tl.tuple, factor: tl.tensor, PLACE: tl.constexpr
) -> None:
    columns, real = _columns(PLACE)
    first = vectors[None, :] + PLACE.start + columns[:, None] * parts_of(PLACE.bits)
    for part in tl.static_range(parts_of(PLACE.bits)):
        tl.store(first + part, parts[part] * factor[None, :], real[:, None] & live[None, :])


@triton.jit
def _load_planes(
    page: tl.tensor, slots: tl.tensor, columns: tl.tensor, real: tl.tensor, PLACE: tl.constexpr
) -> tl.tuple:
    PLANE_STRIDE: tl.constexpr = PLACE.width // parts_of(PLACE.bits) * PLACE.byte_stride
    first = page + (PLACE.offset + slots * PLACE.token_stride + columns * PLACE.byte_stride)
    planes = ()
    for plane in tl.static_range(planes_of(PLACE.bits)):
        planes += (tl.load(first + plane * PLANE_STRIDE, real, 0),)
    return planes


@triton.jit
def _scales(page: tl.tensor, slots: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    pairs = tl.load((page + PLACE.scale_offset).to(tl.pointer_type(tl.uint32)) + slots)
    bits = pairs & 0xFFFF0000 if PLACE.scale_half else pairs << 16
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _scores(
    page: tl.tensor, slots: tl.tensor, queries: tl.tuple, PLACE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    columns, real = _columns(PLACE)
    planes = _load_planes(page, slots[:, None], columns[None, :], real[None, :], PLACE)
    products = tl.zeros((slots.shape[0], queries[0].shape[1]), tl.float32)
    for part in tl.static_range(parts_of(PLACE.bits)):
        products = _dot(levels(planes, PLACE.bits, part, PTX), queries[part], products)
    return products * _scales(page, slots, PLACE)[:, None]


@triton.jit
def _add(
    page: tl.tensor,
    slots: tl.tensor,
    seen: tl.tensor,
    weights: tl.tensor,
    decay: tl.tensor,
    sums: tl.tuple,
    PLACE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    columns, real = _columns(PLACE)
    planes = _load_planes(page, slots[None, :], columns[:, None], real[:, None], PLACE)
    scaled = (weights * tl.where(seen, _scales(page, slots, PLACE), 0)[:, None]).to(tl.bfloat16)
    added = ()
    for part in tl.static_range(parts_of(PLACE.bits)):
        added += (_dot(levels(planes, PLACE.bits, part, PTX), scaled, sums[part] * decay[None, :]),)
    return added
