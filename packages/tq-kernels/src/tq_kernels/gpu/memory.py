"""The kernels' grouped arguments, and the address arithmetic they share. Offsets are 64-bit."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tq_kernels import layout, paged

PAGE_TOKENS = tl.constexpr(layout.PAGE_TOKENS)
RUN = tl.constexpr(layout.WIDTH_MULTIPLE)
"""The maps are applied this many coordinates at a time, to bound registers and shared memory."""
NO_SCORE = tl.constexpr(paged.NO_SCORE)
LOG2_E = tl.constexpr(math.log2(math.e))


class Rows(NamedTuple):
    """`[tokens, heads, dim]`"""

    data: Any
    token_stride: int
    head_stride: int


class Pages(NamedTuple):
    data: Any
    block_stride: int
    head_stride: int
    table: Any


class Exact(NamedTuple):
    """A pool of exact tokens with its block table."""

    data: Any
    block_stride: int
    head_stride: int
    token_stride: int
    block_tokens: int
    table: Any
    table_stride: int
    columns: int


class Sequences(NamedTuple):
    query_starts: Any
    seq_lens: Any
    exact_starts: Any
    num_sinks: int
    sliding_window: int
    slides: tl.constexpr


class Softmax(NamedTuple):
    """`scale` and `soft_cap` are in base two. The flags compile out what is unused."""

    scale: float
    soft_cap: float
    sink_logits: Any
    is_capped: tl.constexpr
    has_sinks: tl.constexpr


class Maps(NamedTuple):
    """The tensors of a codec that attention needs."""

    mean: Any
    synthesis: Any


class Encoder(NamedTuple):
    """The tensors of a codec that the store needs."""

    mean: Any
    analysis: Any
    feedback: Any
    probe: Any


@triton.constexpr_function
def padded(size: int) -> int:
    """The block size that holds `size` entries and that `tl.dot` accepts."""
    return max(16, 1 << (size - 1).bit_length())


@triton.constexpr_function
def placement(side: Any, segment: int) -> layout.Placement:
    """Plain indexing would give a value that Triton 3.6 cannot pass to a function."""
    return side.placements[segment]


@triton.jit
def row_at(rows: Rows, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return rows.data + token.to(tl.int64) * rows.token_stride + head.to(tl.int64) * rows.head_stride


@triton.jit
def token_at(
    pool: Exact, seq: tl.tensor, head: tl.tensor, position: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    column = position // pool.block_tokens % pool.columns
    block = tl.load(pool.table + seq.to(tl.int64) * pool.table_stride + column, mask, 0)
    inside = head.to(tl.int64) * pool.head_stride + position % pool.block_tokens * pool.token_stride
    return pool.data + block.to(tl.int64) * pool.block_stride + inside


@triton.jit
def new_tokens(sequences: Sequences, seq: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row of a sequence's first new token, that token's position, and how many there are."""
    first = tl.load(sequences.query_starts + seq)
    count = tl.load(sequences.query_starts + seq + 1) - first
    return first - tl.load(sequences.query_starts), tl.load(sequences.seq_lens + seq) - count, count


@triton.jit
def load_vectors(starts: tl.tensor, live: tl.tensor | None, DIM: tl.constexpr) -> tl.tensor:
    """`[len(starts), padded(DIM)]`, zero in the padding and where not `live`."""
    entries = tl.arange(0, padded(DIM))[None, :]
    mask = entries < DIM
    if live is not None:
        mask = mask & live[:, None]
    return tl.load(starts[:, None] + entries, mask, 0)


@triton.jit
def oldest_seen(sequences: Sequences, position: tl.tensor) -> tl.tensor:
    """The first position that the query at `position` attends to."""
    oldest = tl.zeros_like(position)
    if sequences.slides:
        oldest = tl.maximum(position - sequences.sliding_window + 1, 0)
    return oldest


@triton.jit
def split_pages(
    sequences: Sequences, seq: tl.tensor, start: tl.tensor, splits: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first position read from pages, the pages per split, and how many splits get any."""
    low = tl.maximum(oldest_seen(sequences, start), sequences.num_sinks)
    end = tl.load(sequences.exact_starts + seq)
    pages = tl.where(end > low, tl.cdiv(end, PAGE_TOKENS) - low // PAGE_TOKENS, 0)
    share = tl.maximum(tl.cdiv(pages, splits), 1)
    return low, share, tl.cdiv(pages, share)


@triton.jit
def soft_capped(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`cap * tanh(scores / cap)`"""
    return cap - 2 * cap / (1 + tl.exp2(tl.minimum(scores * (2 * LOG2_E / cap), 60)))
