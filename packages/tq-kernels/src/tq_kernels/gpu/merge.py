"""Implements a layer's last launch, which merges the pieces and the exact tokens' result.

A program takes the same row of `TASKS` neighbouring tasks. Their pieces lie in consecutive slots,
so merging is attention over those slots, with each piece's lse as its score. One long request is
therefore spread over as many programs as it has query heads, and many short ones share one map.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tq_kernels.gpu.arithmetic import (
    contain_nans,
    saturating_cast,
    softmax_step,
    to_bfloat16,
)
from tq_kernels.gpu.memory import (
    LOG2_E,
    NO_SCORE,
    CodecTensors,
    PartialAttention,
    SoftmaxParams,
    StridedTensor,
    await_previous_launch,
    issue_loads_together,
    padded,
    release_next_launch,
    row_at,
    unsigned_div,
)
from tq_kernels.gpu.work import WorkList, load_task, program_share, task_slots, total_cost

TASKS = tl.constexpr(16)


class _TaskRanges(NamedTuple):
    """Holds the range of rows and the range of slots for each of a program's tasks."""

    first_row: Any
    end_row: Any
    first_slot: Any
    end_slot: Any


@triton.jit(do_not_specialize=["num_tasks", "num_rows", "task_rows", "num_programs"])
def finish_attention(
    out: StridedTensor,
    pieces: PartialAttention,
    exact: PartialAttention,
    values: CodecTensors,
    work: WorkList,
    softmax: SoftmaxParams,
    num_tasks: tl.tensor,
    num_rows: tl.tensor,
    task_rows: tl.tensor,
    num_programs: tl.tensor,
    VALUES: tl.constexpr,
    GROUP: tl.constexpr,
    SLOTS: tl.constexpr,
    ENTRIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Merges each task's pieces, maps them back to values, and adds the exact tokens' share.

    The grid is (blocks of tasks, KV heads times `task_rows`, runs of `ENTRIES` output entries).
    """
    kv_head = unsigned_div(tl.program_id(1), task_rows)
    task_row = tl.program_id(1) - kv_head * task_rows
    columns = tl.arange(0, padded(VALUES.width))
    entries = tl.program_id(2) * ENTRIES + tl.arange(0, ENTRIES)[None, :]
    in_bounds = entries < VALUES.dim
    # Loads that do not depend on the pieces are issued first, so they arrive during the merge.
    directions = values.synthesis + (kv_head * VALUES.width + columns[:, None]) * VALUES.dim
    synthesis = tl.load(directions + entries, (columns < VALUES.width)[:, None] & in_bounds, 0)
    mean = tl.load(values.mean + kv_head * VALUES.dim + entries, in_bounds, 0)
    tasks = _load_tasks(work, num_tasks, num_programs)
    row = tasks.first_row + task_row
    valid = row < tasks.end_row
    index, head = kv_head.to(tl.int64) * num_rows + row, kv_head * GROUP + row % GROUP

    await_previous_launch(OVERLAP)
    exact_out, exact_lse = _load_exact(exact, index, valid, entries, VALUES.dim)

    coded, coded_max, coded_sum = _merge(
        pieces, tasks, num_programs + num_tasks, columns, VALUES.width, SLOTS
    )
    coded = tl.dot(coded.to(tl.bfloat16), to_bfloat16(synthesis, True), coded_sum[:, None] * mean)

    row_max = tl.maximum(coded_max, exact_lse)
    coded_weight, exact_weight = tl.exp2(coded_max - row_max), tl.exp2(exact_lse - row_max)
    row_sum = coded_weight * coded_sum + exact_weight
    if softmax.has_sinks:
        row_sum += tl.exp2(tl.load(softmax.sink_logits + head) * LOG2_E - row_max)
    normaliser = 1 / row_sum
    result = coded * (coded_weight * normaliser)[:, None]
    result += exact_out.to(tl.float32) * (exact_weight * normaliser)[:, None]
    target = row_at(out, row // GROUP, head)[:, None] + entries
    tl.store(target, saturating_cast(result, out.data.dtype.element_ty), valid[:, None] & in_bounds)


@triton.jit(do_not_specialize=["num_tasks", "num_programs"])
def combine_pieces(
    combined: PartialAttention,
    pieces: PartialAttention,
    work: WorkList,
    num_tasks: tl.tensor,
    num_programs: tl.tensor,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Merges each task's pieces into one, as if a single program had read all the pages.

    A wide synthesis matrix is divided among many programs of `finish_attention`. Without this
    launch, each of them would merge the same pieces. The grid is as there, but its last axis takes
    runs of `COLUMNS` columns of the pieces.
    """
    release_next_launch(OVERLAP)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    tasks = _load_tasks(work, num_tasks, num_programs)
    await_previous_launch(OVERLAP)
    vectors, row_max, row_sum = _merge(
        pieces, tasks, num_programs + num_tasks, columns, WIDTH, SLOTS
    )
    task_index = tl.program_id(0) * TASKS + tl.arange(0, TASKS)
    slot = tl.program_id(1).to(tl.int64) * (1 + num_tasks) + task_index
    valid = task_index < num_tasks
    # A NaN here has come from an lse, so all programs of a row find it.
    vectors, lse = contain_nans(vectors * (1 / row_sum)[:, None], row_max + tl.log2(row_sum))
    target = combined.vectors + slot[:, None] * WIDTH + columns[None, :]
    tl.store(target, vectors, valid[:, None] & (columns < WIDTH)[None, :])
    tl.store(combined.lse + slot, lse, valid & (tl.program_id(2) == 0))


@triton.jit
def _load_tasks(work: WorkList, num_tasks: tl.tensor, num_programs: tl.tensor) -> _TaskRanges:
    """Loads this program's tasks. Past the end of the list, the last one repeats with no rows."""
    task_index = tl.program_id(0) * TASKS + tl.arange(0, TASKS)
    total, clamped_index = total_cost(work, num_tasks), tl.minimum(task_index, num_tasks - 1)
    task = load_task(work, clamped_index)
    issue_loads_together()
    first_slot, end_slot = task_slots(task, clamped_index, program_share(total, num_programs))
    end_row = tl.where(task_index < num_tasks, task.end_row, 0)
    return _TaskRanges(task.first_row, end_row, first_slot, end_slot)


@triton.jit
def _merge(
    pieces: PartialAttention,
    tasks: _TaskRanges,
    num_slots: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the unnormalised output, `row_max` and `row_sum` of each of this program's tasks."""
    first, end_slot = tl.min(tasks.first_slot), tl.max(tasks.end_slot)
    base = tl.program_id(1).to(tl.int64) * num_slots
    vectors, lse = pieces.vectors + base * WIDTH, pieces.lse + base

    acc = tl.zeros((TASKS, columns.shape[0]), tl.float32)
    row_max = tl.full((TASKS,), NO_SCORE, tl.float32)
    row_sums = tl.zeros((SLOTS, TASKS), tl.float32)
    while first < end_slot:
        slot = first + tl.arange(0, SLOTS)
        piece_vectors, scores = _load_pieces(vectors, lse, slot, end_slot, columns, WIDTH)
        is_own = (slot[:, None] >= tasks.first_slot[None, :]) & (
            slot[:, None] < tasks.end_slot[None, :]
        )
        scores = tl.where(is_own, scores[:, None], -float("inf"))
        weights, decay, row_max = softmax_step(scores, row_max, 0)
        # Summing the rounded weights keeps the result an exact weighted mean.
        weights = weights.to(tl.bfloat16)
        row_sums = row_sums * decay[None, :] + weights.to(tl.float32)
        acc = tl.dot(weights.T, piece_vectors, acc * decay[:, None])
        first += SLOTS
    return acc, row_max, tl.sum(row_sums, 0)


@triton.jit
def _load_exact(
    exact: PartialAttention,
    index: tl.tensor,
    valid: tl.tensor,
    entries: tl.tensor,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    vectors = exact.vectors + index[:, None] * DIM + entries
    return tl.load(vectors, valid[:, None] & (entries < DIM)), tl.load(exact.lse + index, valid, 0)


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
    piece_vectors = tl.load(vectors + slot[:, None] * WIDTH + columns[None, :], mask, 0)
    issue_loads_together()
    return piece_vectors, scores
