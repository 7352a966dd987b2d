"""The last launch: merge each task's pieces, map the result back, and add the exact tokens' share.

A program takes the same row of `TASKS` neighbouring tasks. Their pieces lie in consecutive slots,
so merging is attention over those slots, with each piece's lse as its score. One long request is
therefore spread over as many programs as it has query heads, and many short ones share one map.
"""

import triton
import triton.language as tl

from tq_kernels.gpu.arithmetic import (
    finite_or_zero,
    pinned,
    saturated,
    softmax_step,
)
from tq_kernels.gpu.memory import (
    LOG2_E,
    NO_SCORE,
    Maps,
    Results,
    Rows,
    Softmax,
    padded,
    row_at,
)
from tq_kernels.gpu.work import WorkList, load_task, task_slots

TASKS = tl.constexpr(16)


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
) -> None:
    """Grid: blocks of tasks; KV heads times `task_rows`; runs of `ENTRIES` of the output."""
    kv_head, task_row = tl.program_id(1) // task_rows, tl.program_id(1) % task_rows
    columns = tl.arange(0, padded(VALUES.width))
    entries = tl.program_id(2) * ENTRIES + tl.arange(0, ENTRIES)[None, :]
    real = entries < VALUES.dim
    # All that does not depend on the pieces is asked for first, and arrives during the merge.
    directions = values.synthesis + (kv_head * VALUES.width + columns[:, None]) * VALUES.dim
    synthesis = tl.load(directions + entries, (columns < VALUES.width)[:, None] & real, 0)
    mean = tl.load(values.mean + kv_head * VALUES.dim + entries, real, 0)
    number = tl.program_id(0) * TASKS + tl.arange(0, TASKS)
    task = load_task(work, tl.minimum(number, num_tasks - 1))
    row = task.first_row + task_row
    live = (number < num_tasks) & (row < task.end_row)
    index, head = kv_head.to(tl.int64) * num_rows + row, kv_head * GROUP + row % GROUP

    exact_lse = tl.load(exact.lse + index, live, 0)
    exact_part = tl.load(
        exact.vectors + index[:, None] * VALUES.dim + entries, live[:, None] & real
    )

    coded, coded_max, coded_sum = _merge(
        pieces, work, num_tasks, programs, columns, VALUES.width, SLOTS
    )
    coded = tl.dot(
        coded.to(tl.bfloat16), pinned(synthesis.to(tl.bfloat16)), coded_sum[:, None] * mean
    )

    row_max = tl.maximum(coded_max, exact_lse)
    coded_weight, exact_weight = tl.exp2(coded_max - row_max), tl.exp2(exact_lse - row_max)
    row_sum = coded_weight * coded_sum + exact_weight
    if softmax.has_sinks:
        row_sum += tl.exp2(tl.load(softmax.sink_logits + head) * LOG2_E - row_max)
    result = coded * (coded_weight / row_sum)[:, None]
    result += exact_part.to(tl.float32) * (exact_weight / row_sum)[:, None]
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
) -> None:
    """Leave one piece for each task, as if a single program had read all the pages.

    A wide map is shared out over many programs of `finish_attention`, and without this launch each
    of them would merge the same pieces. Grid: as there, with runs of `COLUMNS` of the pieces.
    """
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    vectors, row_max, row_sum = _merge(pieces, work, num_tasks, programs, columns, WIDTH, SLOTS)
    number = tl.program_id(0) * TASKS + tl.arange(0, TASKS)
    slot, live = tl.program_id(1).to(tl.int64) * (1 + num_tasks) + number, number < num_tasks
    tl.store(
        combined.vectors + slot[:, None] * WIDTH + columns[None, :],
        finite_or_zero(vectors * (1 / row_sum)[:, None]),
        live[:, None] & (columns < WIDTH)[None, :],
    )
    tl.store(combined.lse + slot, row_max + tl.log2(row_sum), live & (tl.program_id(2) == 0))


@triton.jit
def _merge(
    pieces: Results,
    work: WorkList,
    num_tasks: tl.tensor,
    programs: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weighted sums of this program's tasks, with the maximum and the sum of the softmax."""
    task = tl.minimum(tl.program_id(0) * TASKS + tl.arange(0, TASKS), num_tasks - 1)
    low, high = task_slots(work, task, num_tasks, programs)
    first_slot, end_slot = tl.min(low), tl.max(high)
    base = tl.program_id(1).to(tl.int64) * (programs + num_tasks)
    vectors, lse = pieces.vectors + base * WIDTH, pieces.lse + base

    total = tl.zeros((TASKS, columns.shape[0]), tl.float32)
    row_max, sums = tl.full((TASKS,), NO_SCORE, tl.float32), tl.zeros((SLOTS, TASKS), tl.float32)
    first = first_slot
    while first < end_slot:
        slot = first + tl.arange(0, SLOTS)
        parts, scores = _load_pieces(vectors, lse, slot, end_slot, columns, WIDTH)
        is_own = (slot[:, None] >= low[None, :]) & (slot[:, None] < high[None, :])
        scores = tl.where(is_own, scores[:, None], -float("inf"))
        weights, decay, row_max = softmax_step(scores, row_max, 0)
        # Summing the rounded weights keeps the result an exact weighted mean.
        weights = weights.to(tl.bfloat16)
        sums = sums * decay[None, :] + weights.to(tl.float32)
        total = tl.dot(weights.T, pinned(parts), total * decay[:, None])
        first += SLOTS
    return total, row_max, tl.sum(sums, 0)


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
    return parts, scores
