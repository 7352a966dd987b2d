"""Builds the work list, which divides a step's page reads evenly whatever the sequence lengths.

A *row* is one query token with one query head of a KV head's group, numbered `token * group +
head`. A *task* is a block of one sequence's rows with the pages that they read. One launch lists
the tasks with their cumulative cost, and the list then serves every head of every layer.

Each KV head is given some programs, and each program takes an equal stretch of the cost, as in
Stream-K (Osama et al., 2023). The part of a task that falls to one program is a *piece*. Its result
goes to slot `program + task`, so a task's pieces lie side by side and no slot is left out.

The list counts pages, not bytes, and does not say where it is cut. So heads of different widths
can share it: a wider head only needs more programs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tq_kernels.gpu.memory import (
    PAGE_TOKENS,
    Sequences,
    load_fields,
    new_tokens,
    unsigned_div,
    window_start,
)

TASK_COST = tl.constexpr(1)
"""Starting a piece and writing its result cost this much, in the list's units."""

PLANNED_TASKS = tl.constexpr(256)
SEARCHED_TASKS = tl.constexpr(128)
_INFINITE_COST = tl.constexpr(2**31 - 1)


class Task(NamedTuple):
    """Describes a block of one sequence's rows, and their pages. Fields are int32 on the device."""

    seq: Any
    first_row: Any
    end_row: Any
    position_shift: Any
    """Adding this to a token's index in the step gives its position in its sequence."""
    low: Any
    high: Any
    """The task reads the positions from `low` up to `high`."""
    start_cost: Any
    end_cost: Any
    """These two are the cumulative cost before this task and after it."""


TASK_FIELDS = tl.constexpr(len(Task._fields))


class WorkList(NamedTuple):
    """Points to `tasks`, which holds one `Task` after another.

    A unit of cost is `2 ** unit_shift` pages, which is one page unless 32 bits would overflow.
    """

    tasks: Any
    unit_shift: tl.constexpr


@triton.jit(do_not_specialize=["num_tasks", "num_seqs", "max_blocks"])
def plan_work(
    work: WorkList,
    sequences: Sequences,
    num_tasks: tl.tensor,
    num_seqs: tl.tensor,
    max_blocks: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Fills the list, in one program. No sequence has over `max_blocks` blocks of `ROWS` rows.

    `num_tasks` is a bound that the host knows, so some tasks are left without rows or pages.
    """
    total = 0
    for first in range(0, num_tasks, PLANNED_TASKS):
        task = first + tl.arange(0, PLANNED_TASKS)
        # Bisect for the sequence. When each has one task, as in decoding, there is no need.
        seq, remaining = tl.zeros_like(task), num_seqs
        if max_blocks == 1:
            seq, remaining = tl.minimum(task, num_seqs - 1), 1
        while remaining > 1:
            middle = seq + remaining // 2
            is_before = _first_task(sequences, middle, max_blocks, GROUP, ROWS) <= task
            seq = tl.where(is_before, middle, seq)
            remaining -= remaining // 2
        token, start, count = new_tokens(sequences, seq)
        row = (task - _first_task(sequences, seq, max_blocks, GROUP, ROWS)) * ROWS
        low = tl.maximum(window_start(sequences, start + row // GROUP), sequences.num_sinks)
        high = tl.load(sequences.exact_starts + seq)
        has_pages = (row < count * GROUP) & (low < high)
        low, high = tl.where(has_pages, low, 0), tl.where(has_pages, high, 0)

        pages = tl.cdiv(high, PAGE_TOKENS) - low // PAGE_TOKENS
        costs = TASK_COST + tl.cdiv(pages, 1 << work.unit_shift)
        ends = total + tl.cumsum(costs, 0)
        first_row, end_row = token * GROUP + row, (token + count) * GROUP
        fields = Task(seq, first_row, end_row, start - token, low, high, ends - costs, ends)
        for i in tl.static_range(TASK_FIELDS):
            tl.store(work.tasks + task * TASK_FIELDS + i, fields[i], task < num_tasks)
        total += tl.sum(costs)


@triton.jit
def _first_task(
    sequences: Sequences,
    seq: tl.tensor,
    max_blocks: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Returns the index of a sequence's first task.

    Both bounds leave room for every block of the earlier sequences, so the smaller one is used.
    """
    tokens = tl.load(sequences.query_starts + seq) - tl.load(sequences.query_starts)
    return tl.minimum(seq * max_blocks, seq + tokens * GROUP // ROWS)


def count_tasks(num_seqs: int, num_rows: int, max_blocks: int, block_rows: int) -> int:
    """Returns the list's length, which is what `_first_task` would give past the last sequence."""
    return min(num_seqs * max_blocks, num_seqs + num_rows // block_rows)


@triton.jit
def load_task(work: WorkList, task: tl.tensor) -> Task:
    return Task(*load_fields(work.tasks + task * TASK_FIELDS, TASK_FIELDS))


@triton.jit
def _end_cost_at(work: WorkList, task: tl.tensor) -> tl.tensor:
    """Returns a pointer to a task's last field. Loading it brings the whole task into L1."""
    return work.tasks + (task + 1) * TASK_FIELDS - 1


@triton.jit
def total_cost(work: WorkList, num_tasks: tl.tensor) -> tl.tensor:
    return tl.load(_end_cost_at(work, num_tasks - 1))


@triton.jit
def program_share(total: tl.tensor, num_programs: tl.tensor) -> tl.tensor:
    """Returns the cost per program, rounded up so that `total` itself belongs to a program."""
    return unsigned_div(total, num_programs) + 1


@triton.jit
def program_start(
    work: WorkList, num_tasks: tl.tensor, program: tl.tensor, num_programs: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the range of cost that a program takes, and the first task that touches it.

    That task may end just where the range begins, and then has an empty piece.
    """
    # The first costs are loaded before the total is needed, which saves one wait for memory.
    lanes = tl.arange(0, SEARCHED_TASKS)
    ends = tl.load(_end_cost_at(work, lanes), lanes < num_tasks, _INFINITE_COST)
    share = program_share(total_cost(work, num_tasks), num_programs)
    low = program * share
    task, searched = tl.sum((ends < low).to(tl.int32)), SEARCHED_TASKS
    while task == searched:
        ends = tl.load(_end_cost_at(work, task + lanes), task + lanes < num_tasks, _INFINITE_COST)
        task += tl.sum((ends < low).to(tl.int32))
        searched += SEARCHED_TASKS
    return low, low + share, task


@triton.jit
def piece_pages(
    work: WorkList, task: Task, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the range of block table columns that a task reads between two costs.

    The range may run past the task's last page.
    """
    first_cost, first_page = task.start_cost + TASK_COST, task.low // PAGE_TOKENS
    skipped = tl.maximum(low - first_cost, 0) << work.unit_shift
    taken = tl.maximum(tl.minimum(high, task.end_cost) - first_cost, 0) << work.unit_shift
    return first_page + skipped, first_page + taken


@triton.jit
def task_slots(task: Task, task_index: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the range of the slots that hold a task's pieces."""
    return unsigned_div(task.start_cost, share) + task_index, unsigned_div(
        task.end_cost, share
    ) + task_index + 1
