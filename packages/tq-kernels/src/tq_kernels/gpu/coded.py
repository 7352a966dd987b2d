"""Implements a layer's second launch: attention over pages, one work list piece at a time.

Tokens lie on the long side of each product and rows on the short one, so that a decode step's few
rows waste little. Each part of a segment gets a product of its own, with the matching slice of the
query: codes are never reordered.

Queries meet keys in float16, whose three extra bits matter when scores are large. Weights meet
values in bfloat16, because they are multiplied by the values' scales and need its range.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tq_kernels.gpu.arithmetic import (
    apply_soft_cap,
    contain_nans,
    join_interleaved,
    softmax_step,
    split_interleaved,
)
from tq_kernels.gpu.lookup import levels, parts_of
from tq_kernels.gpu.memory import (
    NO_SCORE,
    PAGE_TOKENS,
    MappedQueries,
    PagePool,
    PartialAttention,
    Sequences,
    SoftmaxParams,
    await_previous_launch,
    padded,
    placement,
    prefetch,
    release_next_launch,
    window_start,
)
from tq_kernels.gpu.page_loads import (
    PageSlots,
    load_key_planes,
    load_scales,
    load_value_planes,
    num_columns,
)
from tq_kernels.gpu.work import WorkList, load_task, piece_pages, program_start

_LARGEST_QUERY = tl.constexpr(2.0**15)
"""A task's queries are scaled to this magnitude, which is well inside float16's range."""


class PageTiles(NamedTuple):
    """Holds the rows and tokens of one product in `attend_pages`, and its loop's pipeline depth."""

    rows: int
    tokens: int
    stages: int
    rows_on_left: bool


@triton.jit(do_not_specialize=["page_table_stride", "num_tasks", "num_rows", "task_rows"])
def attend_pages(
    mapped: MappedQueries,
    pieces: PartialAttention,
    pages: PagePool,
    work: WorkList,
    sequences: Sequences,
    softmax: SoftmaxParams,
    page_table: tl.tensor,
    page_table_stride: tl.tensor,
    num_tasks: tl.tensor,
    num_rows: tl.tensor,
    task_rows: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    GROUP: tl.constexpr,
    TILES: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Attends to this program's share of the pages, and writes one partial result per piece.

    `pieces` is `[num_kv_heads, task_rows, slots]`. The grid is (programs, KV heads).
    """
    ROWS: tl.constexpr = TILES.rows
    TILE: tl.constexpr = TILES.tokens
    STAGES: tl.constexpr = TILES.stages
    ROWS_LEFT: tl.constexpr = TILES.rows_on_left
    release_next_launch(OVERLAP)
    program, num_programs, kv_head = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    low_cost, high_cost, task_index = program_start(work, num_tasks, program, num_programs)
    head_pages = pages.data + kv_head.to(tl.int64) * pages.head_stride
    TILES_PER_PAGE: tl.constexpr = PAGE_TOKENS // TILE
    continues = task_index < num_tasks
    # Addresses hoisted out of this loop would hold registers all through the inner one.
    while tl.condition(continues, disable_licm=True):
        task = load_task(work, task_index)
        first_page, end_page = piece_pages(work, task, low_cost, high_cost)
        first_tile = first_page * TILES_PER_PAGE
        end_tile = tl.minimum(end_page * TILES_PER_PAGE, tl.cdiv(task.high, TILE))
        table = page_table + task.seq.to(tl.int64) * page_table_stride
        prefetch(table + first_page)

        row = task.first_row + tl.arange(0, ROWS)
        index, valid = kv_head.to(tl.int64) * num_rows + row, row < task.end_row
        await_previous_launch(OVERLAP)
        queries, query_scale, offset = _load_queries(mapped, index, valid, KEYS)
        oldest = window_start(sequences, row // GROUP + task.position_shift)

        acc = ()
        for s in tl.static_range(len(VALUES.placements)):
            acc += (_zero_acc(placement(VALUES, s), ROWS),)
        row_max, row_sum = tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
        lanes, length = tl.arange(0, TILE), (task.high - task.low).to(tl.uint32)
        for tile in tl.range(first_tile, end_tile, num_stages=STAGES):
            page = head_pages + _load_block(table, tile, TILES_PER_PAGE) * pages.block_stride
            slots = PageSlots(((TILES_PER_PAGE - 1) & tile) * TILE, lanes)
            # The comparison is unsigned, so that it tests both ends of the range at once.
            in_range = (tile * TILE - task.low + lanes).to(tl.uint32) < length

            scores, key_planes = _score_tile(
                page, slots, queries, query_scale, KEYS, ROWS_LEFT, PTX
            )
            if softmax.has_soft_cap:
                scores = apply_soft_cap(scores + offset[None, :], softmax.soft_cap)
            if sequences.has_sliding_window:
                in_window = lanes[:, None] >= (oldest - tile * TILE)[None, :]
                scores = tl.where(in_window, scores, -float("inf"))
            scores = tl.where(in_range[:, None], scores, -float("inf"))
            weights, decay, row_max = softmax_step(scores, row_max, 0)
            row_sum = row_sum * decay + tl.sum(weights, 0)

            new_acc = ()
            for s in tl.static_range(len(VALUES.placements)):
                if VALUES.offset == 0:
                    planes = [plane.T for plane in key_planes[s]]
                else:
                    planes = load_value_planes(page, slots, placement(VALUES, s))
                values = levels(planes, placement(VALUES, s).bits, tl.bfloat16, PTX)
                scales = tl.where(in_range, load_scales(page, slots, placement(VALUES, s)), 0)
                scaled = (weights * scales[:, None]).to(tl.bfloat16)
                new_acc += (_accumulate(values, scaled, acc[s], decay, ROWS_LEFT),)
            acc = new_acc

        if not softmax.has_soft_cap:
            row_max += offset
        piece_row = kv_head.to(tl.int64) * task_rows + tl.arange(0, ROWS)
        slot = piece_row * (num_programs + num_tasks) + program + task_index
        _store_piece(pieces, slot, tl.arange(0, ROWS) < task_rows, acc, row_max, row_sum, VALUES)
        task_index += 1
        continues = (task.end_cost < high_cost) & (task_index < num_tasks)


@triton.jit
def _load_block(table: tl.tensor, tile: tl.tensor, TILES_PER_PAGE: tl.constexpr) -> tl.tensor:
    return tl.load(table + tl.cast(tile, tl.uint32) // TILES_PER_PAGE).to(tl.int64)


@triton.jit
def _dot(
    codes: tl.tensor, per_row: tl.tensor, acc: tl.tensor, ROWS_LEFT: tl.constexpr
) -> tl.tensor:
    """Returns `acc + codes @ per_row`.

    `ROWS_LEFT` computes the transposed product, in which each warp owns either whole rows or its
    own eight tokens.
    """
    return tl.dot(per_row.T, codes.T, acc.T).T if ROWS_LEFT else tl.dot(codes, per_row, acc)


@triton.jit
def _padded_entries(PLACE: tl.constexpr) -> tl.tensor:
    """Returns a segment's coordinate indices as a row, padded as its planes' columns are."""
    return tl.arange(0, padded(num_columns(PLACE)) * parts_of(PLACE.bits))[None, :]


@triton.jit
def _load_queries(
    mapped: MappedQueries, index: tl.tensor, valid: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Returns each segment's float16 `[columns, rows]` parts, their scale, and score offsets."""
    starts, offset = mapped.vectors + index * KEYS.width, tl.load(mapped.offsets + index, valid, 0)
    segments, largest = (), 1e-30
    for s in tl.static_range(len(KEYS.placements)):
        entries = _padded_entries(placement(KEYS, s))
        mask = valid[:, None] & (entries < placement(KEYS, s).width)
        segments += (tl.load(starts[:, None] + placement(KEYS, s).start + entries, mask, 0),)
        largest = tl.maximum(largest, tl.max(tl.abs(segments[s])))
    queries = ()
    for s in tl.static_range(len(KEYS.placements)):
        narrowed = (segments[s] * (_LARGEST_QUERY / largest)).to(tl.float16)
        parts = split_interleaved(narrowed, parts_of(placement(KEYS, s).bits))
        queries += ([part.T for part in parts],)
    return queries, largest * (1 / _LARGEST_QUERY), offset


@triton.jit
def _score_tile(
    page: tl.tensor,
    slots: PageSlots,
    queries: tl.tuple,
    query_scale: tl.tensor,
    KEYS: tl.constexpr,
    ROWS_LEFT: tl.constexpr,
    PTX: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """Returns a tile's `[tokens, rows]` scores, and the key planes, which MLA reuses as values."""
    planes, scores = (), tl.zeros((slots.offsets.shape[0], queries[0][0].shape[1]), tl.float32)
    for s in tl.static_range(len(KEYS.placements)):
        planes += (load_key_planes(page, slots, placement(KEYS, s)),)
        keys = levels(planes[s], placement(KEYS, s).bits, tl.float16, PTX)
        products = tl.zeros_like(scores)
        for part in tl.static_range(len(keys)):
            products = _dot(keys[part], queries[s][part], products, ROWS_LEFT)
        term = products * (load_scales(page, slots, placement(KEYS, s)) * query_scale)[:, None]
        scores = scores + term if s else term
    return scores, planes


@triton.jit
def _zero_acc(PLACE: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    parts = ()
    for _ in tl.static_range(parts_of(PLACE.bits)):
        parts += (tl.zeros((padded(num_columns(PLACE)), ROWS), tl.float32),)
    return parts


@triton.jit
def _accumulate(
    values: tl.tuple, weights: tl.tensor, acc: tl.tuple, decay: tl.tensor, ROWS_LEFT: tl.constexpr
) -> tl.tuple:
    """Rescales each part's accumulator by `decay`, and adds the tile's weighted values."""
    new_acc = ()
    for part in tl.static_range(len(values)):
        new_acc += (_dot(values[part], weights, acc[part] * decay[None, :], ROWS_LEFT),)
    return new_acc


@triton.jit
def _store_piece(
    pieces: PartialAttention,
    slot: tl.tensor,
    valid: tl.tensor,
    acc: tl.tuple,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    VALUES: tl.constexpr,
) -> None:
    """Normalises the accumulators, and writes them and their lse to `slot`."""
    row_sum = tl.where(row_sum == 0, 1, row_sum)
    lse = row_max + tl.log2(row_sum)
    for s in tl.static_range(len(VALUES.placements)):
        vectors = join_interleaved([part.T for part in acc[s]]) * (1 / row_sum)[:, None]
        vectors, lse = contain_nans(vectors, lse)
        entries = _padded_entries(placement(VALUES, s))
        target = pieces.vectors + slot[:, None] * VALUES.width + placement(VALUES, s).start
        tl.store(target + entries, vectors, valid[:, None] & (entries < placement(VALUES, s).width))
    tl.store(pieces.lse + slot, lse, valid)
