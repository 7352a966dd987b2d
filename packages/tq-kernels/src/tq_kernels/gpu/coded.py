"""The second launch: attention over pages, on tensor cores, in the pieces of the work list.

Tokens lie on the long side of each product and rows on the short one, so that a decode step's few
rows waste little. Each part of a segment gets a product of its own, with the matching slice of the
query: codes are never reordered.

Queries meet keys in float16, whose three extra bits matter when scores are large. Weights meet
values in bfloat16, because they are multiplied by the values' scales and need its range.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tq_kernels.gpu.arithmetic import (
    contain_nans,
    join_interleaved,
    soft_capped,
    softmax_step,
    split_interleaved,
)
from tq_kernels.gpu.lookup import levels, parts_of, planes_of
from tq_kernels.gpu.memory import (
    NO_SCORE,
    PAGE_TOKENS,
    MappedQueries,
    Pages,
    Results,
    Sequences,
    Softmax,
    await_previous_launch,
    oldest_seen,
    padded,
    placement,
    prefetch,
    release_next_launch,
)
from tq_kernels.gpu.work import WorkList, load_task, piece_pages, program_start

_LARGEST_QUERY = tl.constexpr(2.0**15)
"""A task's queries are scaled to this size, which keeps them well inside float16's range."""


class Slots(NamedTuple):
    """Tokens of a page. With the first apart, the offsets are the same in each trip of a loop."""

    first: Any
    offsets: Any


@triton.jit(do_not_specialize=["page_table_stride", "num_tasks", "num_rows", "task_rows"])
def attend_pages(
    mapped: MappedQueries,
    pieces: Results,
    pages: Pages,
    work: WorkList,
    sequences: Sequences,
    softmax: Softmax,
    page_table: tl.tensor,
    page_table_stride: tl.tensor,
    num_tasks: tl.tensor,
    num_rows: tl.tensor,
    task_rows: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS_LEFT: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Fill `pieces`, which is `[kv_heads, task_rows, slots]`. Grid: programs; KV heads."""
    release_next_launch(OVERLAP)
    program, programs, kv_head = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    low_cost, high_cost, number = program_start(work, num_tasks, program, programs)
    head_pages = pages.data + kv_head.to(tl.int64) * pages.head_stride
    TILES: tl.constexpr = PAGE_TOKENS // TILE
    continues = number < num_tasks
    # Addresses hoisted out of this loop would hold registers all through the inner one.
    while tl.condition(continues, disable_licm=True):
        task = load_task(work, number)
        first_page, end_page = piece_pages(work, task, low_cost, high_cost)
        first_tile = first_page * TILES
        end_tile = tl.minimum(end_page * TILES, tl.cdiv(task.high, TILE))
        table = page_table + task.seq.to(tl.int64) * page_table_stride
        prefetch(table + first_page)

        row = task.first_row + tl.arange(0, ROWS)
        index, live = kv_head.to(tl.int64) * num_rows + row, row < task.end_row
        await_previous_launch(OVERLAP)
        queries, query_scale, offset = _load_queries(mapped, index, live, KEYS)
        oldest = oldest_seen(sequences, row // GROUP + task.position_shift)

        sums = ()
        for s in tl.static_range(len(VALUES.placements)):
            sums += (_zero_parts(placement(VALUES, s), ROWS),)
        row_max, row_sum = tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
        lanes, length = tl.arange(0, TILE), (task.high - task.low).to(tl.uint32)
        for tile in tl.range(first_tile, end_tile, num_stages=STAGES):
            page = head_pages + _load_block(table, tile, TILES) * pages.block_stride
            slots = Slots(((TILES - 1) & tile) * TILE, lanes)
            # Unsigned, so that one comparison tests both ends.
            seen = (tile * TILE - task.low + lanes).to(tl.uint32) < length

            scores, key_planes = _score(page, slots, queries, query_scale, KEYS, ROWS_LEFT, PTX)
            if softmax.is_capped:
                scores = soft_capped(scores + offset[None, :], softmax.soft_cap)
            if sequences.slides:
                in_window = lanes[:, None] >= (oldest - tile * TILE)[None, :]
                scores = tl.where(in_window, scores, -float("inf"))
            scores = tl.where(seen[:, None], scores, -float("inf"))
            weights, decay, row_max = softmax_step(scores, row_max, 0)
            row_sum = row_sum * decay + tl.sum(weights, 0)

            added = ()
            for s in tl.static_range(len(VALUES.placements)):
                if VALUES.offset == 0:
                    planes = [plane.T for plane in key_planes[s]]
                else:
                    planes = _value_planes(page, slots, placement(VALUES, s))
                values = levels(planes, placement(VALUES, s).bits, tl.bfloat16, PTX)
                scales = tl.where(seen, load_scales(page, slots, placement(VALUES, s)), 0)
                scaled = (weights * scales[:, None]).to(tl.bfloat16)
                added += (_add(values, scaled, sums[s], decay, ROWS_LEFT),)
            sums = added

        if not softmax.is_capped:
            row_max += offset
        own_row = kv_head.to(tl.int64) * task_rows + tl.arange(0, ROWS)
        slot = own_row * (programs + num_tasks) + program + number
        _store_piece(pieces, slot, tl.arange(0, ROWS) < task_rows, sums, row_max, row_sum, VALUES)
        number += 1
        continues = (task.end_cost < high_cost) & (number < num_tasks)


@triton.jit
def _load_block(table: tl.tensor, tile: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    return tl.load(table + tl.cast(tile, tl.uint32) // TILES).to(tl.int64)


@triton.jit
def _dot(
    codes: tl.tensor, by_row: tl.tensor, total: tl.tensor, ROWS_LEFT: tl.constexpr
) -> tl.tensor:
    """With `ROWS_LEFT` the sides swap. Each warp then owns whole rows, or its own eight tokens."""
    return tl.dot(by_row.T, codes.T, total.T).T if ROWS_LEFT else tl.dot(codes, by_row, total)


@triton.constexpr_function
def _columns(place: tl.constexpr) -> int:
    """The byte columns of one plane of a segment."""
    return place.width // parts_of(place.bits)


@triton.jit
def _entries(PLACE: tl.constexpr) -> tl.tensor:
    """A segment's coordinates as a row, padded as its planes' columns are."""
    return tl.arange(0, padded(_columns(PLACE)) * parts_of(PLACE.bits))[None, :]


@triton.jit
def _load_queries(
    mapped: MappedQueries, index: tl.tensor, live: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Each segment's parts as float16 `[columns, rows]`, their factor, and the rows' offsets."""
    starts, offset = mapped.vectors + index * KEYS.width, tl.load(mapped.offsets + index, live, 0)
    segments, largest = (), 1e-30
    for s in tl.static_range(len(KEYS.placements)):
        entries = _entries(placement(KEYS, s))
        mask = live[:, None] & (entries < placement(KEYS, s).width)
        segments += (tl.load(starts[:, None] + placement(KEYS, s).start + entries, mask, 0),)
        largest = tl.maximum(largest, tl.max(tl.abs(segments[s])))
    queries = ()
    for s in tl.static_range(len(KEYS.placements)):
        narrowed = (segments[s] * (_LARGEST_QUERY / largest)).to(tl.float16)
        parts = split_interleaved(narrowed, parts_of(placement(KEYS, s).bits))
        queries += ([part.T for part in parts],)
    return queries, largest * (1 / _LARGEST_QUERY), offset


@triton.jit
def _score(
    page: tl.tensor,
    slots: Slots,
    queries: tl.tuple,
    query_scale: tl.tensor,
    KEYS: tl.constexpr,
    ROWS_LEFT: tl.constexpr,
    PTX: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """A tile's `[tokens, rows]` scores, and each segment's planes, which MLA's values reuse."""
    planes, scores = (), tl.zeros((slots.offsets.shape[0], queries[0][0].shape[1]), tl.float32)
    for s in tl.static_range(len(KEYS.placements)):
        planes += (_key_planes(page, slots, placement(KEYS, s)),)
        keys, products = (
            levels(planes[s], placement(KEYS, s).bits, tl.float16, PTX),
            tl.zeros_like(scores),
        )
        for part in tl.static_range(len(keys)):
            products = _dot(keys[part], queries[s][part], products, ROWS_LEFT)
        term = products * (load_scales(page, slots, placement(KEYS, s)) * query_scale)[:, None]
        scores = scores + term if s else term
    return scores, planes


@triton.jit
def _zero_parts(PLACE: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    parts = ()
    for _ in tl.static_range(parts_of(PLACE.bits)):
        parts += (tl.zeros((padded(_columns(PLACE)), ROWS), tl.float32),)
    return parts


@triton.jit
def _add(
    values: tl.tuple, weights: tl.tensor, sums: tl.tuple, decay: tl.tensor, ROWS_LEFT: tl.constexpr
) -> tl.tuple:
    added = ()
    for part in tl.static_range(len(values)):
        added += (_dot(values[part], weights, sums[part] * decay[None, :], ROWS_LEFT),)
    return added


@triton.jit
def _store_piece(
    pieces: Results,
    slot: tl.tensor,
    wanted: tl.tensor,
    sums: tl.tuple,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    VALUES: tl.constexpr,
) -> None:
    row_sum = tl.where(row_sum == 0, 1, row_sum)
    lse = row_max + tl.log2(row_sum)
    for s in tl.static_range(len(VALUES.placements)):
        vectors = join_interleaved([part.T for part in sums[s]]) * (1 / row_sum)[:, None]
        vectors, lse = contain_nans(vectors, lse)
        entries = _entries(placement(VALUES, s))
        target = pieces.vectors + slot[:, None] * VALUES.width + placement(VALUES, s).start
        tl.store(
            target + entries, vectors, wanted[:, None] & (entries < placement(VALUES, s).width)
        )
    tl.store(pieces.lse + slot, lse, wanted)


@triton.jit
def load_planes(
    page: tl.tensor, slots: Slots, columns: tl.tensor, real: tl.tensor, PLACE: tl.constexpr
) -> tl.tuple:
    first = page + slots.first * PLACE.token_stride
    offsets = PLACE.offset + slots.offsets * PLACE.token_stride + columns * PLACE.byte_stride
    planes = ()
    for plane in tl.static_range(planes_of(PLACE.bits)):
        planes += (
            tl.load(first + (offsets + plane * _columns(PLACE) * PLACE.byte_stride), real, 0),
        )
    return planes


@triton.jit
def _key_planes(page: tl.tensor, slots: Slots, PLACE: tl.constexpr) -> tl.tuple:
    """Each plane as `[tokens, columns]`."""
    columns = tl.arange(0, padded(_columns(PLACE)))[None, :]
    return load_planes(
        page, Slots(slots.first, slots.offsets[:, None]), columns, columns < _columns(PLACE), PLACE
    )


@triton.jit
def _value_planes(page: tl.tensor, slots: Slots, PLACE: tl.constexpr) -> tl.tuple:
    """Each plane as `[columns, tokens]`."""
    columns = tl.arange(0, padded(_columns(PLACE)))[:, None]
    return load_planes(
        page, Slots(slots.first, slots.offsets[None, :]), columns, columns < _columns(PLACE), PLACE
    )


@triton.jit
def load_scales(page: tl.tensor, slots: Slots, PLACE: tl.constexpr) -> tl.tensor:
    pairs = tl.load(
        (page + PLACE.scale_offset).to(tl.pointer_type(tl.uint32)) + slots.first + slots.offsets
    )
    bits = pairs & 0xFFFF0000 if PLACE.scale_half else pairs << 16
    return bits.to(tl.float32, bitcast=True)
