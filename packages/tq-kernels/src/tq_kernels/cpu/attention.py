"""Split-KV attention: share the work among threads, add the exact tokens, merge the splits.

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
from tq_kernels.cpu.memory import Pool, Rows, Side, Step
from tq_kernels.cpu.simd import Pointer, jit, load, pointer, save
from tq_kernels.cpu.softmax import Block
from tq_kernels.cpu.threads import Kernel, job_at, job_type, launcher, take_seat, take_ticket
from tq_kernels.layout import PAGE_TOKENS
from tq_kernels.paged import NO_SCORE, Batch, LayerCache, Scoring

_LOG2_E = math.log2(math.e)
_CACHE_LINE = np.int64(64)
_MAX_ROWS = 128
_MIN_SPLIT_PAGES = 4
_TASKS_PER_THREAD = 4
_PARTIAL_HEADER = 16
"""A split's result for a row is its peak and its total, padding, then its unnormalised output."""


class _Plan(NamedTuple):
    scale: float
    soft_cap: float
    sliding_window: int
    sink_logits: int
    group: int
    splits: int
    capacity: int
    stride: int
    page_bytes: int
    partials: int
    scratch: int
    scratch_bytes: int


class _Job(NamedTuple):
    plan: _Plan
    query: Rows
    key: Rows
    value: Rows
    out: Rows
    step: Step
    keys: Side
    values: Side
    pages: Pool
    recent: Pool
    sinks: Pool


class _Task(NamedTuple):
    seq: int
    head: int
    first_row: int
    rows: int
    split: int


_JOB = job_type(_Job)


@launcher
def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: LayerCache,
    batch: Batch,
    scoring: Scoring,
    out: torch.Tensor,
) -> None:
    step, keys, values, *pools = memory.describe(cache, batch)
    threads, (tokens, heads, _) = torch.get_num_threads(), query.shape
    group = heads // cache.num_kv_heads
    capacity = min(_MAX_ROWS, (batch.max_query_len * group + 15) // 16 * 16)
    blocks = cache.num_kv_heads * max(batch.size, tokens * group // capacity)
    splits = min(threads, -(-_TASKS_PER_THREAD * threads // blocks))
    stride = softmax.row_stride(max(keys.dim, keys.width, values.dim, values.width))
    share = softmax.scratch_floats(capacity, stride)
    scratch = memory.empty(
        threads * share + tokens * heads * splits * (_PARTIAL_HEADER + values.dim)
    )
    plan = _Plan(
        scoring.scale * _LOG2_E,
        (scoring.soft_cap or 0) * _LOG2_E,
        scoring.sliding_window or 2**31,
        0 if scoring.sink_logits is None else scoring.sink_logits.data_ptr(),
        group,
        splits,
        capacity,
        stride,
        cache.layout.page_bytes,
        scratch.data_ptr() + 4 * threads * share,
        scratch.data_ptr(),
        4 * share,
    )
    job = (plan, *map(memory.rows, (query, key, value, out)), step, keys, values, *pools)
    _attend(job, threads)
    # A team of any other size would make OpenMP end some threads and start them again.
    _merge(job, threads if tokens > 1 else 1)


def _attend_tasks(address: Pointer) -> None:
    job = job_at(address, _JOB)
    plan = job.plan
    block = softmax.carve(
        plan.scratch + take_seat(job) * plan.scratch_bytes,
        plan.capacity,
        plan.stride,
        plan.soft_cap,
    )
    ticket, number = take_ticket(job), 0
    for seq in range(job.step.num_seqs):
        rows = memory.new_tokens(job.step, seq)[2] * plan.group
        for head in range(job.step.num_kv_heads):
            for first_row in range(0, rows, plan.capacity):
                number += plan.splits
                while ticket < number:
                    count, split = min(plan.capacity, rows - first_row), ticket % plan.splits
                    task = _Task(seq, head, first_row, count, split)
                    _begin(job, block, task)
                    low, high = _split_range(job, task, block.oldest[0])
                    if low < high:
                        source = (seq, head, low, high, plan.page_bytes)
                        attend_pages(block, count, job.keys, job.values, job.pages, source)
                    if split == plan.splits - 1:
                        _attend_exact(job, block, task)
                    _publish(job, block, task)
                    ticket = take_ticket(job)


def _merge_tokens(address: Pointer) -> None:
    job = job_at(address, _JOB)
    starts, dim = pointer(job.step.query_starts, int32), job.values.dim
    token = take_ticket(job)
    while token < starts[job.step.num_seqs] - starts[0]:
        for head in range(job.step.num_kv_heads * job.plan.group):
            merged = _partial(job, token, head)
            output = merged + _PARTIAL_HEADER
            for split in range(1, job.plan.splits):
                other = merged + split * (_PARTIAL_HEADER + dim)
                peak = max(merged[0], other[0])
                own, theirs = np.exp2(merged[0] - peak), np.exp2(other[0] - peak)
                merged[0], merged[1] = peak, merged[1] * own + other[1] * theirs
                rescale(output, own, dim)
                add_scaled(output, other + _PARTIAL_HEADER, theirs, dim)
            if job.plan.sink_logits:
                sink = pointer(job.plan.sink_logits, float32)[head] * _LOG2_E
                merged[1] += np.exp2(float32(sink) - merged[0])
            rescale(output, float32(1) / merged[1], dim)
            memory.write_floats(memory.row_at(job.out, token, head), output, dim, job.step.dtype)
        token = take_ticket(job)


_attend, _merge = Kernel(_attend_tasks, _Job), Kernel(_merge_tokens, _Job)


@jit
def _token_and_head(job: _Job, task: _Task, row: int) -> tuple[int, int]:
    offset, member = divmod(task.first_row + row, job.plan.group)
    return memory.new_tokens(job.step, task.seq)[0] + offset, task.head * job.plan.group + member


@jit
def _begin(job: _Job, block: Block, task: _Task) -> None:
    start = memory.new_tokens(job.step, task.seq)[1]
    for row in range(task.rows):
        token, head = _token_and_head(job, task, row)
        query = block.queries + row * block.stride
        memory.read_floats(
            query, memory.row_at(job.query, token, head), job.keys.dim, job.step.dtype
        )
        rescale(query, float32(job.plan.scale), job.keys.dim)
        fill_zeros(block.output + row * block.stride, job.values.dim)
        block.peak[row], block.total[row] = NO_SCORE, 0
        position = start + (task.first_row + row) // job.plan.group
        block.oldest[row] = max(0, position - job.plan.sliding_window + 1)


@jit
def _split_range(job: _Job, task: _Task, oldest: int) -> tuple[int, int]:
    low, end = max(oldest, job.step.num_sinks), int(pointer(job.step.exact_starts, int32)[task.seq])
    base = low // PAGE_TOKENS * PAGE_TOKENS
    length = PAGE_TOKENS * max(-((base - end) // (PAGE_TOKENS * job.plan.splits)), _MIN_SPLIT_PAGES)
    return max(base + task.split * length, low), min(base + (task.split + 1) * length, end)


@jit
def _attend_exact(job: _Job, block: Block, task: _Task) -> None:
    """The sinks, the recent tokens and the step's own, as one list, in float32."""
    key_dim, value_dim, group, dtype = job.keys.dim, job.values.dim, job.plan.group, job.step.dtype
    exact_start = int(pointer(job.step.exact_starts, int32)[task.seq])
    num_sinks = min(job.step.num_sinks, exact_start)
    older = num_sinks + memory.new_tokens(job.step, task.seq)[1] - exact_start
    listed = older + (task.first_row + task.rows - 1) // group + 1
    for first in range(_list_index(block.oldest[0], num_sinks, exact_start), listed, PAGE_TOKENS):
        count = min(PAGE_TOKENS, listed - first)
        for lane in range(count):
            key, value = _exact_token(job, task, first + lane, num_sinks, older)
            memory.touch(key, key_dim * job.step.itemsize, _CACHE_LINE)
            memory.touch(value, value_dim * job.step.itemsize, _CACHE_LINE)
        for lane in range(count):
            key = _exact_token(job, task, first + lane, num_sinks, older)[0]
            memory.read_floats(block.spare, key, key_dim, dtype)
            for i in range(key_dim):
                block.panel[i * PAGE_TOKENS + lane] = block.spare[i]
        for row in range(task.rows):
            scores, query = block.scores + row * PAGE_TOKENS, block.queries + row * block.stride
            fill_zeros(scores, np.int64(PAGE_TOKENS))
            add_product(scores, query, block.panel, key_dim, np.int64(PAGE_TOKENS))
            visible = older + (task.first_row + row) // group + 1 - first
            if block.soft_cap:
                softmax.cap_scores(block, row, float32(0))
            hidden = _list_index(block.oldest[row], num_sinks, exact_start) - first
            softmax.absorb(block, row, max(0, hidden), min(count, visible), True)
        for lane in range(count):
            value = _exact_token(job, task, first + lane, num_sinks, older)[1]
            memory.read_floats(block.panel + lane * value_dim, value, value_dim, dtype)
        for row in range(task.rows):
            output = block.output + row * block.stride
            rescale(output, block.decay[row], value_dim)
            add_product(output, block.scores + row * PAGE_TOKENS, block.panel, count, value_dim)


@jit
def _list_index(position: int, num_sinks: int, exact_start: int) -> int:
    """How many exact tokens lie before `position`."""
    return min(position, num_sinks) + max(0, position - exact_start)


@jit
def _exact_token(
    job: _Job, task: _Task, index: int, num_sinks: int, older: int
) -> tuple[Pointer, Pointer]:
    token, start, _ = memory.new_tokens(job.step, task.seq)
    if index >= older:
        row = token + index - older
        return memory.row_at(job.key, row, task.head), memory.row_at(job.value, row, task.head)
    if index < num_sinks:
        stored = memory.token_at(job.sinks, task.seq, task.head, index)
    else:
        stored = memory.token_at(job.recent, task.seq, task.head, start + index - older)
    return stored, stored + job.step.value_offset


@jit
def _partial(job: _Job, token: int, head: int) -> Pointer:
    """A row's first split. The others follow it."""
    index = (token * job.step.num_kv_heads * job.plan.group + head) * job.plan.splits
    return pointer(job.plan.partials, float32) + index * (_PARTIAL_HEADER + job.values.dim)


@jit
def _publish(job: _Job, block: Block, task: _Task) -> None:
    for row in range(task.rows):
        token, head = _token_and_head(job, task, row)
        partial = _partial(job, token, head) + task.split * (_PARTIAL_HEADER + job.values.dim)
        partial[0], partial[1] = block.peak[row], block.total[row]
        for i in range(0, job.values.dim, 16):
            save(partial + (_PARTIAL_HEADER + i), load(block.output + (row * block.stride + i), 16))
