"""Implements split-KV attention on the CPU: it divides the work, then merges the splits.

A *row* is one query token with one query head. A task is a block of rows that share a sequence and
a KV head, over one split of their history.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numba import float32, int32

from tq_kernels.cpu import memory, softmax
from tq_kernels.cpu.coded import attend_pages
from tq_kernels.cpu.linear import add_product, add_scaled, fill_zeros, rescale
from tq_kernels.cpu.memory import CodecView, PoolView, StepView, TensorView
from tq_kernels.cpu.simd import Pointer, jit, load, pointer, save
from tq_kernels.cpu.softmax import RowBlock
from tq_kernels.cpu.threads import (
    ParallelKernel,
    job_at,
    job_type,
    next_task_index,
    next_thread_index,
    runs_eagerly,
)
from tq_kernels.layout import PAGE_TOKENS
from tq_kernels.paged import NO_SCORE, Batch, LayerCache, Scoring

_LOG2_E = math.log2(math.e)
_CACHE_LINE = np.int64(64)
_MAX_ROWS = 128
_MIN_SPLIT_PAGES = 4
_TASKS_PER_THREAD = 4
_PARTIAL_HEADER = 16
"""A split's result for a row is `row_max`, `row_sum`, padding to this size, then its output."""


class _AttendPlan(NamedTuple):
    """Holds the scoring, in base two, and the sizes and addresses of the scratch memory."""

    scale: float
    soft_cap: float
    sliding_window: int
    sink_logits: int
    group: int
    num_splits: int
    capacity: int
    stride: int
    page_bytes: int
    partials: int
    scratch: int
    scratch_bytes: int


class _AttendJob(NamedTuple):
    plan: _AttendPlan
    query: TensorView
    key: TensorView
    value: TensorView
    out: TensorView
    step: StepView
    keys: CodecView
    values: CodecView
    pages: PoolView
    recent: PoolView
    sinks: PoolView


class _AttendTask(NamedTuple):
    seq: int
    head: int
    first_row: int
    rows: int
    split: int


_JOB = job_type(_AttendJob)


@runs_eagerly
def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: LayerCache,
    batch: Batch,
    scoring: Scoring,
    out: torch.Tensor,
) -> None:
    step, keys, values, pages, recent, sinks = memory.describe(cache, batch)
    num_threads = torch.get_num_threads()
    num_tokens, num_heads, _ = query.shape
    group = num_heads // cache.num_kv_heads
    capacity = min(_MAX_ROWS, (batch.max_query_len * group + 15) // 16 * 16)
    num_blocks = cache.num_kv_heads * max(batch.size, num_tokens * group // capacity)
    num_splits = min(num_threads, -(-_TASKS_PER_THREAD * num_threads // num_blocks))
    stride = softmax.row_stride(max(keys.dim, keys.width, values.dim, values.width))
    floats_per_thread = softmax.scratch_floats(capacity, stride)
    partial_floats = num_tokens * num_heads * num_splits * (_PARTIAL_HEADER + values.dim)
    scratch = memory.empty(num_threads * floats_per_thread + partial_floats)
    plan = _AttendPlan(
        scale=scoring.scale * _LOG2_E,
        soft_cap=(scoring.soft_cap or 0) * _LOG2_E,
        sliding_window=scoring.sliding_window or 2**31,
        sink_logits=0 if scoring.sink_logits is None else scoring.sink_logits.data_ptr(),
        group=group,
        num_splits=num_splits,
        capacity=capacity,
        stride=stride,
        page_bytes=cache.layout.page_bytes,
        partials=scratch.data_ptr() + 4 * num_threads * floats_per_thread,
        scratch=scratch.data_ptr(),
        scratch_bytes=4 * floats_per_thread,
    )
    job = _AttendJob(
        plan,
        memory.tensor_view(query),
        memory.tensor_view(key),
        memory.tensor_view(value),
        memory.tensor_view(out),
        step,
        keys,
        values,
        pages,
        recent,
        sinks,
    )
    _attend(job, num_threads)
    # Any other thread count would make OpenMP end some threads and start them again later.
    _merge(job, num_threads if num_tokens > 1 else 1)


def _attend_tasks(address: Pointer) -> None:
    """Runs on every thread. Each walks the same list of tasks, and does those that it claims."""
    job = job_at(address, _JOB)
    plan = job.plan
    block = softmax.make_block(
        plan.scratch + next_thread_index(job) * plan.scratch_bytes,
        plan.capacity,
        plan.stride,
        plan.soft_cap,
    )
    claimed, num_listed = next_task_index(job), 0
    for seq in range(job.step.num_seqs):
        rows = memory.new_tokens(job.step, seq)[2] * plan.group
        for head in range(job.step.num_kv_heads):
            for first_row in range(0, rows, plan.capacity):
                num_listed += plan.num_splits
                while claimed < num_listed:
                    count, split = min(plan.capacity, rows - first_row), claimed % plan.num_splits
                    task = _AttendTask(seq, head, first_row, count, split)
                    _start_task(job, block, task)
                    low, high = _split_range(job, task, block.oldest[0])
                    if low < high:
                        source = (seq, head, low, high, plan.page_bytes)
                        attend_pages(block, count, job.keys, job.values, job.pages, source)
                    if split == plan.num_splits - 1:
                        _attend_exact(job, block, task)
                    _store_partials(job, block, task)
                    claimed = next_task_index(job)


def _merge_tokens(address: Pointer) -> None:
    """Runs on every thread. Merges the splits of each claimed token, and writes its output."""
    job = job_at(address, _JOB)
    starts, dim = pointer(job.step.query_starts, int32), job.values.dim
    token = next_task_index(job)
    while token < starts[job.step.num_seqs] - starts[0]:
        for head in range(job.step.num_kv_heads * job.plan.group):
            merged = _partial_at(job, token, head)
            output = merged + _PARTIAL_HEADER
            for split in range(1, job.plan.num_splits):
                other = merged + split * (_PARTIAL_HEADER + dim)
                row_max = max(merged[0], other[0])
                own_weight, other_weight = np.exp2(merged[0] - row_max), np.exp2(other[0] - row_max)
                merged[0], merged[1] = row_max, merged[1] * own_weight + other[1] * other_weight
                rescale(output, own_weight, dim)
                add_scaled(output, other + _PARTIAL_HEADER, other_weight, dim)
            if job.plan.sink_logits:
                sink = pointer(job.plan.sink_logits, float32)[head] * _LOG2_E
                merged[1] += np.exp2(float32(sink) - merged[0])
            rescale(output, float32(1) / merged[1], dim)
            memory.write_floats(memory.row_at(job.out, token, head), output, dim, job.step.dtype)
        token = next_task_index(job)


_attend = ParallelKernel(_attend_tasks, _AttendJob)
_merge = ParallelKernel(_merge_tokens, _AttendJob)


@jit
def _token_and_head(job: _AttendJob, task: _AttendTask, row: int) -> tuple[int, int]:
    offset, head_in_group = divmod(task.first_row + row, job.plan.group)
    first_token = memory.new_tokens(job.step, task.seq)[0]
    return first_token + offset, task.head * job.plan.group + head_in_group


@jit
def _start_task(job: _AttendJob, block: RowBlock, task: _AttendTask) -> None:
    """Loads and scales the task's queries, and resets their softmax."""
    start = memory.new_tokens(job.step, task.seq)[1]
    for row in range(task.rows):
        token, head = _token_and_head(job, task, row)
        query = block.queries + row * block.stride
        memory.read_floats(
            query, memory.row_at(job.query, token, head), job.keys.dim, job.step.dtype
        )
        rescale(query, float32(job.plan.scale), job.keys.dim)
        fill_zeros(block.output + row * block.stride, job.values.dim)
        block.row_max[row], block.row_sum[row] = NO_SCORE, 0
        position = start + (task.first_row + row) // job.plan.group
        block.oldest[row] = max(0, position - job.plan.sliding_window + 1)


@jit
def _split_range(job: _AttendJob, task: _AttendTask, oldest: int) -> tuple[int, int]:
    """Returns the range of positions that the task's split reads from pages."""
    low, end = max(oldest, job.step.num_sinks), int(pointer(job.step.exact_starts, int32)[task.seq])
    base = low // PAGE_TOKENS * PAGE_TOKENS
    pages_per_split = -((base - end) // (PAGE_TOKENS * job.plan.num_splits))
    length = PAGE_TOKENS * max(pages_per_split, _MIN_SPLIT_PAGES)
    return max(base + task.split * length, low), min(base + (task.split + 1) * length, end)


@jit
def _attend_exact(job: _AttendJob, block: RowBlock, task: _AttendTask) -> None:
    """Attends in float32 to the sinks, the recent tokens and the new tokens, as one list."""
    key_dim, value_dim, group, dtype = job.keys.dim, job.values.dim, job.plan.group, job.step.dtype
    exact_start = int(pointer(job.step.exact_starts, int32)[task.seq])
    num_sinks = min(job.step.num_sinks, exact_start)
    num_stored = num_sinks + memory.new_tokens(job.step, task.seq)[1] - exact_start
    num_exact = num_stored + (task.first_row + task.rows - 1) // group + 1
    first_seen = _list_index(block.oldest[0], num_sinks, exact_start)
    for first in range(first_seen, num_exact, PAGE_TOKENS):
        count = min(PAGE_TOKENS, num_exact - first)
        for lane in range(count):
            key, value = _exact_token(job, task, first + lane, num_sinks, num_stored)
            memory.prefetch_range(key, key_dim * job.step.itemsize, _CACHE_LINE)
            memory.prefetch_range(value, value_dim * job.step.itemsize, _CACHE_LINE)
        for lane in range(count):
            key = _exact_token(job, task, first + lane, num_sinks, num_stored)[0]
            memory.read_floats(block.spare, key, key_dim, dtype)
            for i in range(key_dim):
                block.panel[i * PAGE_TOKENS + lane] = block.spare[i]
        for row in range(task.rows):
            scores, query = block.scores + row * PAGE_TOKENS, block.queries + row * block.stride
            fill_zeros(scores, np.int64(PAGE_TOKENS))
            add_product(scores, query, block.panel, key_dim, np.int64(PAGE_TOKENS))
            visible = num_stored + (task.first_row + row) // group + 1 - first
            if block.soft_cap:
                softmax.cap_scores(block, row, float32(0))
            hidden = _list_index(block.oldest[row], num_sinks, exact_start) - first
            softmax.softmax_step(block, row, max(0, hidden), min(count, visible), True)
        for lane in range(count):
            value = _exact_token(job, task, first + lane, num_sinks, num_stored)[1]
            memory.read_floats(block.panel + lane * value_dim, value, value_dim, dtype)
        for row in range(task.rows):
            output = block.output + row * block.stride
            rescale(output, block.decay[row], value_dim)
            add_product(output, block.scores + row * PAGE_TOKENS, block.panel, count, value_dim)


@jit
def _list_index(position: int, num_sinks: int, exact_start: int) -> int:
    """Returns the number of exact tokens before `position`."""
    return min(position, num_sinks) + max(0, position - exact_start)


@jit
def _exact_token(
    job: _AttendJob, task: _AttendTask, index: int, num_sinks: int, num_stored: int
) -> tuple[Pointer, Pointer]:
    """Returns pointers to the key and the value of the exact token at `index` in the list."""
    token, start, _ = memory.new_tokens(job.step, task.seq)
    if index >= num_stored:
        row = token + index - num_stored
        return memory.row_at(job.key, row, task.head), memory.row_at(job.value, row, task.head)
    if index < num_sinks:
        stored = memory.token_at(job.sinks, task.seq, task.head, index)
    else:
        stored = memory.token_at(job.recent, task.seq, task.head, start + index - num_stored)
    return stored, stored + job.step.value_offset


@jit
def _partial_at(job: _AttendJob, token: int, head: int) -> Pointer:
    """Returns a pointer to the result of a row's first split. The other splits follow it."""
    index = (token * job.step.num_kv_heads * job.plan.group + head) * job.plan.num_splits
    return pointer(job.plan.partials, float32) + index * (_PARTIAL_HEADER + job.values.dim)


@jit
def _store_partials(job: _AttendJob, block: RowBlock, task: _AttendTask) -> None:
    for row in range(task.rows):
        token, head = _token_and_head(job, task, row)
        partial = _partial_at(job, token, head) + task.split * (_PARTIAL_HEADER + job.values.dim)
        partial[0], partial[1] = block.row_max[row], block.row_sum[row]
        for i in range(0, job.values.dim, 16):
            save(partial + (_PARTIAL_HEADER + i), load(block.output + (row * block.stride + i), 16))
