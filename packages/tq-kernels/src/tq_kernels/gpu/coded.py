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
    Pages,
    Sequences,
    Softmax,
    new_tokens,
    oldest_seen,
    padded,
    placement,
    soft_capped,
    split_pages,
)


@triton.jit(do_not_specialize=["page_table_stride", "splits"])
def attend_pages(
    mapped: tl.tensor,
    offsets: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    pages: Pages,
    sequences: Sequences,
    softmax: Softmax,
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
    token, start, count = new_tokens(sequences, seq)
    low, share, active = split_pages(sequences, seq, start, splits)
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
        queries += (_load_parts(mapped + index * KEYS.width, live, placement(KEYS, s)),)
    for s in tl.static_range(len(VALUES.placements)):
        sums += (_zero_parts(placement(VALUES, s), ROWS),)
    peak, total = tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)

    end = tl.load(sequences.exact_starts + seq)
    length = (end - low).to(tl.uint32)
    TILES: tl.constexpr = PAGE_TOKENS // TILE
    first_tile = (low // PAGE_TOKENS + split * share) * TILES
    last_tile = tl.minimum(first_tile + share * TILES, tl.cdiv(end, TILE))
    table = pages.table + seq.to(tl.int64) * page_table_stride
    head_pages = pages.data + kv_head.to(tl.int64) * pages.head_stride
    lanes = tl.arange(0, TILE)
    for tile in range(first_tile, last_tile):
        block = tl.load(table + tl.cast(tile, tl.uint32) // TILES)
        page = head_pages + block.to(tl.int64) * pages.block_stride
        slots = ((TILES - 1) & tile) * TILE + lanes
        # Unsigned, so that one comparison tests both ends.
        seen = (tile * TILE - low + lanes).to(tl.uint32) < length

        keys, scores = (), tl.zeros((TILE, ROWS), tl.float32)
        for s in tl.static_range(len(KEYS.placements)):
            keys += (_key_levels(page, slots, placement(KEYS, s), PTX),)
            term = (
                _products(keys[s], queries[s])
                * load_scales(page, slots, placement(KEYS, s))[:, None]
            )
            scores = scores + term if s else term
        if softmax.is_capped:
            scores = soft_capped(scores + offset[None, :], softmax.soft_cap)
        if sequences.slides:
            oldest = oldest_seen(sequences, start + row // GROUP) - tile * TILE
            scores = tl.where(lanes[:, None] >= oldest[None, :], scores, -float("inf"))
        scores = tl.where(seen[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        weights, decay = tl.exp2(scores - new_peak[None, :]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 0)
        added = ()
        for s in tl.static_range(len(VALUES.placements)):
            if VALUES.offset == 0:
                values = [part.T for part in keys[s]]
            else:
                values = _value_levels(page, slots, placement(VALUES, s), PTX)
            scales = tl.where(seen, load_scales(page, slots, placement(VALUES, s)), 0)
            added += (_add(values, (weights * scales[:, None]).to(tl.bfloat16), sums[s], decay),)
        sums = added

    if not softmax.is_capped:
        peak += offset
    index, total = index * splits + split, tl.where(total == 0, 1, total)
    tl.store(log_totals + index, peak + tl.log2(total), live)
    for s in tl.static_range(len(VALUES.placements)):
        _store_parts(
            partials + index * VALUES.width, live, sums[s], 1 / total, placement(VALUES, s)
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
def load_levels(
    page: tl.tensor,
    slots: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    PLACE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    PLANE_STRIDE: tl.constexpr = PLACE.width // parts_of(PLACE.bits) * PLACE.byte_stride
    first = page + (PLACE.offset + slots * PLACE.token_stride + columns * PLACE.byte_stride)
    planes, parts = (), ()
    for plane in tl.static_range(planes_of(PLACE.bits)):
        planes += (tl.load(first + plane * PLANE_STRIDE, real, 0),)
    for part in tl.static_range(parts_of(PLACE.bits)):
        parts += (levels(planes, PLACE.bits, part, PTX),)
    return parts


@triton.jit
def _key_levels(
    page: tl.tensor, slots: tl.tensor, PLACE: tl.constexpr, PTX: tl.constexpr
) -> tl.tuple:
    """Each part as `[tokens, columns]`."""
    columns, real = _columns(PLACE)
    return load_levels(page, slots[:, None], columns[None, :], real[None, :], PLACE, PTX)


@triton.jit
def _value_levels(
    page: tl.tensor, slots: tl.tensor, PLACE: tl.constexpr, PTX: tl.constexpr
) -> tl.tuple:
    """Each part as `[columns, tokens]`."""
    columns, real = _columns(PLACE)
    return load_levels(page, slots[None, :], columns[:, None], real[:, None], PLACE, PTX)


@triton.jit
def load_scales(page: tl.tensor, slots: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    pairs = tl.load((page + PLACE.scale_offset).to(tl.pointer_type(tl.uint32)) + slots)
    bits = pairs & 0xFFFF0000 if PLACE.scale_half else pairs << 16
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _products(keys: tl.tuple, queries: tl.tuple) -> tl.tensor:
    products = tl.zeros((keys[0].shape[0], queries[0].shape[1]), tl.float32)
    for part in tl.static_range(len(keys)):
        products = _dot(keys[part], queries[part], products)
    return products


@triton.jit
def _add(values: tl.tuple, weights: tl.tensor, sums: tl.tuple, decay: tl.tensor) -> tl.tuple:
    added = ()
    for part in tl.static_range(len(values)):
        added += (_dot(values[part], weights, sums[part] * decay[None, :]),)
    return added
