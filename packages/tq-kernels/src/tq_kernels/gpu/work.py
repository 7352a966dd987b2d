"""The work list: how a step's reading of pages is divided evenly, whatever the lengths.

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
    oldest_seen,
    quotient,
)

TASK_COST = tl.constexpr(1)
"""What starting a piece and writing its result cost, in the list's units."""

PLANNED_TASKS = tl.constexpr(256)
SEARCHED_TASKS = tl.constexpr(128)
_BEYOND = tl.constexpr(2**31 - 1)


class Task(NamedTuple):
    """The fields of a task, which are int32 on the device."""

    seq: Any
    first_row: Any
    end_row: Any
    position_shift: Any
    """What to add to a token's index in the step to get its position in its sequence."""
    low: Any
    high: Any
    """The task reads the positions from `low` up to `high`."""
    start_cost: Any
    end_cost: Any
    """The cost of all tasks before this one, and that with its own."""


TASK_FIELDS = tl.constexpr(len(Task._fields))


class WorkList(NamedTuple):
    """`tasks` holds one `Task` after another.

    A unit of cost is `2 ** unit_shift` pages, which is one page unless 32 bits would overflow.
    """

    tasks: Any
    unit_shift: tl.constexpr


@triton.jit(do_not_specialize=["num_tasks", "num_seqs", "most_blocks"])
def plan_work(
    work: WorkList,
    sequences: Sequences,
    num_tasks: tl.tensor,
    num_seqs: tl.tensor,
    most_blocks: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program fills the list. No sequence has more than `most_blocks` blocks of `ROWS` rows.

    `num_tasks` is a bound that the host knows, so some tasks are left without rows or pages.
    """
    total = 0
    for first in range(0, num_tasks, PLANNED_TASKS):
        task = first + tl.arange(0, PLANNED_TASKS)
        # Bisect for the sequence. When each has one task, as in decoding, there is no need.
        seq, remaining = tl.zeros_like(task), num_seqs
        if most_blocks == 1:
            seq, remaining = tl.minimum(task, num_seqs - 1), 1
        while remaining > 1:
            middle = seq + remaining // 2
            is_before = _first_task(sequences, middle, most_blocks, GROUP, ROWS) <= task
            seq = tl.where(is_before, middle, seq)
            remaining -= remaining // 2
        token, start, count = new_tokens(sequences, seq)
        row = (task - _first_task(sequences, seq, most_blocks, GROUP, ROWS)) * ROWS
        low = tl.maximum(oldest_seen(sequences, start + row // GROUP), sequences.num_sinks)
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
    most_blocks: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Either numbering leaves room for every block of the earlier sequences."""
    tokens = tl.load(sequences.query_starts + seq) - tl.load(sequences.query_starts)
    return tl.minimum(seq * most_blocks, seq + tokens * GROUP // ROWS)


def count_tasks(num_seqs: int, num_rows: int, most_blocks: int, block_rows: int) -> int:
    """The host's side of `_first_task`: the number that would follow the last sequence."""
    return min(num_seqs * most_blocks, num_seqs + num_rows // block_rows)


@triton.jit
def load_task(work: WorkList, task: tl.tensor) -> Task:
    return Task(*load_fields(work.tasks + task * TASK_FIELDS, TASK_FIELDS))


@triton.jit
def _end_cost_at(work: WorkList, task: tl.tensor) -> tl.tensor:
    """The last field of a task. Loading it brings the whole task into the first-level cache."""
    return work.tasks + (task + 1) * TASK_FIELDS - 1


@triton.jit
def total_cost(work: WorkList, num_tasks: tl.tensor) -> tl.tensor:
    return tl.load(_end_cost_at(work, num_tasks - 1))


@triton.jit
def program_share(total: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """The cost that each program takes. The `total` itself still falls to a program."""
    return quotient(total, programs) + 1


@triton.jit
def program_start(
    work: WorkList, num_tasks: tl.tensor, program: tl.tensor, programs: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a program's stretch of the cost begins and ends, and the first task that touches it.

    That task may end just where the stretch begins, and then has an empty piece.
    """
    # The first costs are asked for before the total is needed, which saves one wait for memory.
    lanes = tl.arange(0, SEARCHED_TASKS)
    ends = tl.load(_end_cost_at(work, lanes), lanes < num_tasks, _BEYOND)
    share = program_share(total_cost(work, num_tasks), programs)
    low = program * share
    task, searched = tl.sum((ends < low).to(tl.int32)), SEARCHED_TASKS
    while task == searched:
        ends = tl.load(_end_cost_at(work, task + lanes), task + lanes < num_tasks, _BEYOND)
        task += tl.sum((ends < low).to(tl.int32))
        searched += SEARCHED_TASKS
    return low, low + share, task


@triton.jit
def piece_pages(
    work: WorkList, task: Task, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The columns of the page table that a task reads between the costs `low` and `high`.

    The range may run past the task's last page.
    """
    first_cost, first_page = task.start_cost + TASK_COST, task.low // PAGE_TOKENS
    skipped = tl.maximum(low - first_cost, 0) << work.unit_shift
    taken = tl.maximum(tl.minimum(high, task.end_cost) - first_cost, 0) << work.unit_shift
    return first_page + skipped, first_page + taken


@triton.jit
def task_slots(task: Task, number: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range of the slots that hold a task's pieces."""
    return quotient(task.start_cost, share) + number, quotient(task.end_cost, share) + number + 1
