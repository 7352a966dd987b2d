"""The last launch: merge each task's pieces, map the result back, and add the exact tokens' share.

A program takes the same row of `TASKS` neighbouring tasks. Their pieces lie in consecutive slots,
so merging is attention over those slots, with each piece's lse as its score. One long request is
therefore spread over as many programs as it has query heads, and many short ones share one map.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tq_kernels.gpu.arithmetic import (
    contain_nans,
    saturated,
    softmax_step,
    to_bfloat16,
)
from tq_kernels.gpu.memory import (
    LOG2_E,
    NO_SCORE,
    Maps,
    Results,
    Rows,
    Softmax,
    await_previous_launch,
    padded,
    quotient,
    release_next_launch,
    row_at,
    start_loads,
)
from tq_kernels.gpu.work import WorkList, load_task, program_share, task_slots, total_cost

TASKS = tl.constexpr(16)


class _Tasks(NamedTuple):
    """The ranges of rows and of slots of a program's tasks."""

    first_row: Any
    end_row: Any
    first_slot: Any
    end_slot: Any


@triton.jit(do_not_specialize=["num_tasks", "num_rows", "task_rows", "programs"])
def finish_attention(
    out: Rows,
    pieces: Results,
    exact: Results,
    values: Maps,
    work: WorkList,
    softmax: Softmax,
    num_tasks: tl.tensor,
    num_rows: tl.tensor,
    task_rows: tl.tensor,
    programs: tl.tensor,
    VALUES: tl.constexpr,
    GROUP: tl.constexpr,
    SLOTS: tl.constexpr,
    ENTRIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: blocks of tasks; KV heads times `task_rows`; runs of `ENTRIES` of the output."""
    kv_head = quotient(tl.program_id(1), task_rows)
    task_row = tl.program_id(1) - kv_head * task_rows
    columns = tl.arange(0, padded(VALUES.width))
    entries = tl.program_id(2) * ENTRIES + tl.arange(0, ENTRIES)[None, :]
    real = entries < VALUES.dim
    # All that does not depend on the pieces is asked for first, and arrives during the merge.
    directions = values.synthesis + (kv_head * VALUES.width + columns[:, None]) * VALUES.dim
    synthesis = tl.load(directions + entries, (columns < VALUES.width)[:, None] & real, 0)
    mean = tl.load(values.mean + kv_head * VALUES.dim + entries, real, 0)
    tasks = _load_tasks(work, num_tasks, programs)
    row = tasks.first_row + task_row
    live = row < tasks.end_row
    index, head = kv_head.to(tl.int64) * num_rows + row, kv_head * GROUP + row % GROUP

    await_previous_launch(OVERLAP)
    exact_part, exact_lse = _load_exact(exact, index, live, entries, VALUES.dim)

    coded, coded_max, coded_sum = _merge(
        pieces, tasks, programs + num_tasks, columns, VALUES.width, SLOTS
    )
    coded = tl.dot(coded.to(tl.bfloat16), to_bfloat16(synthesis, True), coded_sum[:, None] * mean)

    row_max = tl.maximum(coded_max, exact_lse)
    coded_weight, exact_weight = tl.exp2(coded_max - row_max), tl.exp2(exact_lse - row_max)
    row_sum = coded_weight * coded_sum + exact_weight
    if softmax.has_sinks:
        row_sum += tl.exp2(tl.load(softmax.sink_logits + head) * LOG2_E - row_max)
    normaliser = 1 / row_sum
    result = coded * (coded_weight * normaliser)[:, None]
    result += exact_part.to(tl.float32) * (exact_weight * normaliser)[:, None]
    target = row_at(out, row // GROUP, head)[:, None] + entries
    tl.store(target, saturated(result, out.data.dtype.element_ty), live[:, None] & real)


@triton.jit(do_not_specialize=["num_tasks", "programs"])
def combine_pieces(
    combined: Results,
    pieces: Results,
    work: WorkList,
    num_tasks: tl.tensor,
    programs: tl.tensor,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Leave one piece for each task, as if a single program had read all the pages.

    A wide map is shared out over many programs of `finish_attention`, and without this launch each
    of them would merge the same pieces. Grid: as there, with runs of `COLUMNS` of the pieces.
    """
    release_next_launch(OVERLAP)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    tasks = _load_tasks(work, num_tasks, programs)
    await_previous_launch(OVERLAP)
    vectors, row_max, row_sum = _merge(pieces, tasks, programs + num_tasks, columns, WIDTH, SLOTS)
    number = tl.program_id(0) * TASKS + tl.arange(0, TASKS)
    slot, live = tl.program_id(1).to(tl.int64) * (1 + num_tasks) + number, number < num_tasks
    # A NaN here has come from an lse, so all programs of a row find it.
    vectors, lse = contain_nans(vectors * (1 / row_sum)[:, None], row_max + tl.log2(row_sum))
    target = combined.vectors + slot[:, None] * WIDTH + columns[None, :]
    tl.store(target, vectors, live[:, None] & (columns < WIDTH)[None, :])
    tl.store(combined.lse + slot, lse, live & (tl.program_id(2) == 0))


@triton.jit
def _load_tasks(work: WorkList, num_tasks: tl.tensor, programs: tl.tensor) -> _Tasks:
    """Past the end of the list the last task is repeated, without its rows."""
    number = tl.program_id(0) * TASKS + tl.arange(0, TASKS)
    total, listed = total_cost(work, num_tasks), tl.minimum(number, num_tasks - 1)
    task = load_task(work, listed)
    start_loads()
    first_slot, end_slot = task_slots(task, listed, program_share(total, programs))
    end_row = tl.where(number < num_tasks, task.end_row, 0)
    return _Tasks(task.first_row, end_row, first_slot, end_slot)


@triton.jit
def _merge(
    pieces: Results,
    tasks: _Tasks,
    num_slots: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weighted sums of this program's tasks, with the maximum and the sum of the softmax."""
    first, end_slot = tl.min(tasks.first_slot), tl.max(tasks.end_slot)
    base = tl.program_id(1).to(tl.int64) * num_slots
    vectors, lse = pieces.vectors + base * WIDTH, pieces.lse + base

    total = tl.zeros((TASKS, columns.shape[0]), tl.float32)
    row_max, sums = tl.full((TASKS,), NO_SCORE, tl.float32), tl.zeros((SLOTS, TASKS), tl.float32)
    while first < end_slot:
        slot = first + tl.arange(0, SLOTS)
        parts, scores = _load_pieces(vectors, lse, slot, end_slot, columns, WIDTH)
        is_own = (slot[:, None] >= tasks.first_slot[None, :]) & (
            slot[:, None] < tasks.end_slot[None, :]
        )
        scores = tl.where(is_own, scores[:, None], -float("inf"))
        weights, decay, row_max = softmax_step(scores, row_max, 0)
        # Summing the rounded weights keeps the result an exact weighted mean.
        weights = weights.to(tl.bfloat16)
        sums = sums * decay[None, :] + weights.to(tl.float32)
        total = tl.dot(weights.T, parts, total * decay[:, None])
        first += SLOTS
    return total, row_max, tl.sum(sums, 0)


@triton.jit
def _load_exact(
    exact: Results, index: tl.tensor, live: tl.tensor, entries: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    vectors = exact.vectors + index[:, None] * DIM + entries
    return tl.load(vectors, live[:, None] & (entries < DIM)), tl.load(exact.lse + index, live, 0)


@triton.jit
def _load_pieces(
    vectors: tl.tensor,
    lse: tl.tensor,
    slot: tl.tensor,
    end_slot: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    scores = tl.load(lse + tl.minimum(slot, end_slot - 1))
    mask = (slot < end_slot)[:, None] & (columns < WIDTH)[None, :]
    parts = tl.load(vectors + slot[:, None] * WIDTH + columns[None, :], mask, 0)
    start_loads()
    return parts, scores
