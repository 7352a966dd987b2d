"""Split-KV attention: share the work among threads, add the exact tokens, merge the splits.

A *row* is one query token with one query head. A task is a block of rows that share a sequence and
a KV head, over one split of their history.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numba import float32, int32, prange
from numpy.typing import NDArray

from tq_kernels.cpu import memory, softmax
from tq_kernels.cpu.coded import attend_pages
from tq_kernels.cpu.linear import add_product, add_scaled, fill_zeros, rescale
from tq_kernels.cpu.memory import Pool, Rows, Side, Step
from tq_kernels.cpu.simd import Pointer, jit, kernel, pointer
from tq_kernels.cpu.softmax import NO_SCORE, Block
from tq_kernels.layout import PAGE_TOKENS
from tq_kernels.paged import Batch, LayerCache

_MAX_ROWS = 128
_MIN_SPLIT_PAGES = 4
_PARTIAL_HEADER = 16
"""A split's result for a row is its peak and its total, padding, then its unnormalised output."""


class _Plan(NamedTuple):
    scale: float
    group: int
    splits: int
    capacity: int
    stride: int
    page_bytes: int
    partials: int


class _Task(NamedTuple):
    seq: int
    head: int
    first_row: int
    rows: int
    split: int


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: LayerCache,
    batch: Batch,
    scale: float,
    out: torch.Tensor,
) -> None:
    step, keys, values, *pools = memory.describe(cache, batch)
    workers, (tokens, heads, _) = torch.get_num_threads(), query.shape
    group = heads // step.num_kv_heads
    capacity = min(_MAX_ROWS, (batch.max_query_len * group + 15) // 16 * 16)
    # Splitting evens out the load when there are few blocks of rows; it bounds `partials` too.
    blocks = step.num_kv_heads * max(batch.size, tokens * group // capacity)
    splits = 1 if blocks > 16 * workers else workers
    stride = softmax.row_stride(max(keys.dim, keys.width, values.dim, values.width))
    scratch = np.empty((workers, softmax.scratch_floats(capacity, stride)), np.float32)
    partials = torch.empty(
        (tokens * heads * splits, _PARTIAL_HEADER + values.dim), dtype=torch.float32, device="cpu"
    )
    plan = _Plan(
        scale * math.log2(math.e),
        group,
        splits,
        capacity,
        stride,
        cache.layout.page_bytes,
        partials.data_ptr(),
    )
    tensors = memory.rows(query), memory.rows(key), memory.rows(value), memory.rows(out)
    _attend(plan, *tensors, step, keys, values, *pools, scratch)


@kernel
def _attend(
    plan: _Plan,
    query: Rows,
    key: Rows,
    value: Rows,
    out: Rows,
    step: Step,
    keys: Side,
    values: Side,
    pages: Pool,
    recent: Pool,
    sinks: Pool,
    scratch: NDArray[np.float32],
) -> None:
    workers, base, stride = len(scratch), np.int64(scratch.ctypes.data), scratch.strides[0]
    for worker in prange(workers):
        share = (np.int64(worker), workers, base + np.int64(worker) * stride)
        _run_share(plan, query, key, value, step, keys, values, pages, recent, sinks, share)
    tokens = pointer(step.query_starts, int32)[step.num_seqs] - pointer(step.query_starts, int32)[0]
    for token in prange(tokens):
        _merge(plan, out, step, values.dim, np.int64(token))


@jit
def _run_share(
    plan: _Plan,
    query: Rows,
    key: Rows,
    value: Rows,
    step: Step,
    keys: Side,
    values: Side,
    pages: Pool,
    recent: Pool,
    sinks: Pool,
    share: tuple[int, int, int],
) -> None:
    worker, workers, scratch = share
    block = softmax.carve(scratch, plan.capacity, plan.stride)
    turn = 0
    for seq in range(step.num_seqs):
        token, _, count = memory.new_tokens(step, seq)
        for head in range(step.num_kv_heads):
            for first_row in range(0, count * plan.group, plan.capacity):
                rows = min(plan.capacity, count * plan.group - first_row)
                turn += 1
                for split in range(plan.splits):
                    if (turn + split) % workers != worker:
                        continue
                    task = _Task(seq, head, first_row, rows, split)
                    _begin(block, task, plan, query, step, keys.dim, token)
                    low, high = _split_range(task, plan, step)
                    if low < high:
                        source = (seq, head, low, high, plan.page_bytes)
                        attend_pages(block, rows, keys, values, pages, source)
                    if split == plan.splits - 1:
                        sources = (key, value, recent, sinks)
                        _attend_exact(block, task, plan.group, step, keys.dim, values.dim, sources)
                    _publish(block, task, plan, step, values.dim, token)


@jit
def _begin(
    block: Block, task: _Task, plan: _Plan, query: Rows, step: Step, dim: int, token: int
) -> None:
    for row in range(task.rows):
        offset, member = divmod(task.first_row + row, plan.group)
        source = memory.row_at(query, token + offset, task.head * plan.group + member)
        memory.read_floats(block.queries + row * block.stride, source, dim, step.dtype)
        rescale(block.queries + row * block.stride, float32(plan.scale), dim)
        fill_zeros(block.output + row * block.stride, block.stride)
        block.peak[row], block.total[row] = NO_SCORE, 0


@jit
def _split_range(task: _Task, plan: _Plan, step: Step) -> tuple[int, int]:
    end = np.int64(pointer(step.exact_starts, int32)[task.seq])
    length = PAGE_TOKENS * max(-(-end // (PAGE_TOKENS * plan.splits)), _MIN_SPLIT_PAGES)
    return max(task.split * length, step.num_sinks), min((task.split + 1) * length, end)


@jit
def _attend_exact(
    block: Block,
    task: _Task,
    group: int,
    step: Step,
    key_dim: int,
    value_dim: int,
    sources: tuple[Rows, Rows, Pool, Pool],
) -> None:
    """The sinks, the recent tokens and the step's own, as one list, in float32."""
    start = memory.new_tokens(step, task.seq)[1]
    exact_start = np.int64(pointer(step.exact_starts, int32)[task.seq])
    num_sinks = min(step.num_sinks, exact_start)
    older = num_sinks + start - exact_start
    listed = older + (task.first_row + task.rows - 1) // group + 1
    for first in range(0, listed, PAGE_TOKENS):
        count = min(PAGE_TOKENS, listed - first)
        for lane in range(count):
            k = _exact_token(task, step, key_dim, sources, first + lane, num_sinks, older)[0]
            memory.read_floats(block.spare, k, key_dim, step.dtype)
            for i in range(key_dim):
                block.panel[i * PAGE_TOKENS + lane] = block.spare[i]
        for row in range(task.rows):
            scores, query = block.scores + row * PAGE_TOKENS, block.queries + row * block.stride
            fill_zeros(scores, np.int64(PAGE_TOKENS))
            add_product(scores, query, block.panel, key_dim, np.int64(PAGE_TOKENS))
            visible = older + (task.first_row + row) // group + 1 - first
            softmax.absorb(block, row, np.int64(0), min(count, visible))
        for lane in range(count):
            v = _exact_token(task, step, key_dim, sources, first + lane, num_sinks, older)[1]
            memory.read_floats(block.panel + lane * value_dim, v, value_dim, step.dtype)
        for row in range(task.rows):
            output = block.output + row * block.stride
            rescale(output, block.decay[row], value_dim)
            add_product(output, block.scores + row * PAGE_TOKENS, block.panel, count, value_dim)


@jit
def _exact_token(
    task: _Task,
    step: Step,
    key_dim: int,
    sources: tuple[Rows, Rows, Pool, Pool],
    index: int,
    num_sinks: int,
    older: int,
) -> tuple[Pointer, Pointer]:
    key, value, recent, sinks = sources
    token, start, _ = memory.new_tokens(step, task.seq)
    if index >= older:
        row = token + index - older
        return memory.row_at(key, row, task.head), memory.row_at(value, row, task.head)
    if index < num_sinks:
        stored = memory.token_at(sinks, task.seq, task.head, index)
    else:
        stored = memory.token_at(recent, task.seq, task.head, start + index - older)
    return stored, stored + key_dim * step.itemsize


@jit
def _partial(plan: _Plan, step: Step, dim: int, token: int, head: int, split: int) -> Pointer:
    index = (token * step.num_kv_heads * plan.group + head) * plan.splits + split
    return pointer(plan.partials, float32) + index * (_PARTIAL_HEADER + dim)


@jit
def _publish(block: Block, task: _Task, plan: _Plan, step: Step, dim: int, token: int) -> None:
    for row in range(task.rows):
        offset, member = divmod(task.first_row + row, plan.group)
        head = task.head * plan.group + member
        partial = _partial(plan, step, dim, token + offset, head, task.split)
        partial[0], partial[1] = block.peak[row], block.total[row]
        for i in range(dim):
            partial[_PARTIAL_HEADER + i] = block.output[row * block.stride + i]


@jit
def _merge(plan: _Plan, out: Rows, step: Step, dim: int, token: int) -> None:
    for head in range(step.num_kv_heads * plan.group):
        merged = _partial(plan, step, dim, token, head, np.int64(0))
        output = merged + _PARTIAL_HEADER
        for split in range(1, plan.splits):
            other = _partial(plan, step, dim, token, head, split)
            peak = max(merged[0], other[0])
            own, theirs = np.exp2(merged[0] - peak), np.exp2(other[0] - peak)
            merged[0], merged[1] = peak, merged[1] * own + other[1] * theirs
            rescale(output, own, dim)
            add_scaled(output, other + _PARTIAL_HEADER, theirs, dim)
        rescale(output, float32(1) / merged[1], dim)
        memory.write_floats(memory.row_at(out, token, head), output, dim, step.dtype)
