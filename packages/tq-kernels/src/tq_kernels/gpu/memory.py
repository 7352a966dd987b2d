"""The kernels' grouped arguments, and the address arithmetic they share. Offsets are 64-bit."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tq_kernels import layout

PAGE_TOKENS = tl.constexpr(layout.PAGE_TOKENS)
RUN = tl.constexpr(layout.WIDTH_MULTIPLE)
"""The maps are applied this many coordinates at a time, to bound registers and shared memory."""
NO_SCORE = tl.constexpr(-1e30)
"""The peak of a row that has seen nothing. Finite, so that differences are never NaN."""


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
def new_tokens(sequences: Sequences, seq: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row of a sequence's first new token, and how many there are."""
    first = tl.load(sequences.query_starts + seq)
    count = tl.load(sequences.query_starts + seq + 1) - first
    return first - tl.load(sequences.query_starts), count


@triton.jit
def load_vectors(starts: tl.tensor, live: tl.tensor | None, DIM: tl.constexpr) -> tl.tensor:
    """`[len(starts), padded(DIM)]`, zero in the padding and where not `live`."""
    entries = tl.arange(0, padded(DIM))[None, :]
    mask = entries < DIM
    if live is not None:
        mask = mask & live[:, None]
    return tl.load(starts[:, None] + entries, mask, 0)


@triton.jit
def split_pages(
    sequences: Sequences, seq: tl.tensor, splits: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """How many pages each split of a sequence takes, and how many splits get any."""
    end = tl.load(sequences.exact_starts + seq)
    pages = tl.where(end > sequences.num_sinks, tl.cdiv(end, PAGE_TOKENS), 0)
    share = tl.maximum(tl.cdiv(pages, splits), 1)
    return share, tl.cdiv(pages, share)
