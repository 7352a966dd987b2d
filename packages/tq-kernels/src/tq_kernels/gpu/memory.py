"""The kernels' grouped arguments, and the address arithmetic they share. Offsets are 64-bit."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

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
    """A pool of pages. Its table goes apart, so that kernels do not specialise on the width."""

    data: Any
    block_stride: int
    head_stride: int


class ExactPool(NamedTuple):
    """A pool of exact tokens with its block table."""

    data: Any
    block_stride: int
    head_stride: int
    token_stride: int
    block_tokens: tl.constexpr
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


class ExactTokens(NamedTuple):
    """A layer's exact tokens: the step's own keys and values, and the two pools of older ones."""

    key: Rows
    value: Rows
    recent: ExactPool
    sinks: ExactPool
    sequences: Sequences
    alignment: tl.constexpr
    """Of every vector, in bytes. The compiler loses track of it when it chooses between pools."""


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


class Side(NamedTuple):
    """The compile-time shape of the keys or the values."""

    dim: int
    width: int
    offset: int
    """Where they start in an exact token. Values that start at zero are the keys' leading part."""
    placements: tuple[layout.Placement, ...]


class Results(NamedTuple):
    """Attention over some of the tokens: normalised `[..., dim]` vectors and their base-two lse."""

    vectors: Any
    lse: Any


class MappedQueries(NamedTuple):
    """Scaled queries in the keys' mapped space, float32 `[kv_heads, rows, width]`.

    `offsets [kv_heads, rows]` holds the score of the keys' mean, which every coded token shares.
    """

    vectors: Any
    offsets: Any


@triton.constexpr_function
def padded(size: int) -> int:
    """The block size that holds `size` entries and that `tl.dot` accepts."""
    return max(16, 1 << (size - 1).bit_length())


@triton.constexpr_function
def placement(side: Side, segment: int) -> layout.Placement:
    """Plain indexing would give a value that Triton 3.6 cannot pass to a function."""
    return side.placements[segment]


@triton.jit
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a // b` where neither is negative, which takes half the instructions."""
    return (tl.cast(a, tl.uint32) // tl.cast(b, tl.uint32)).to(tl.int32)


@triton.jit
def row_at(rows: Rows, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return rows.data + token.to(tl.int64) * rows.token_stride + head.to(tl.int64) * rows.head_stride


@triton.jit
def token_at(
    pool: ExactPool,
    seq: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    wanted: tl.tensor,
    earliest: tl.tensor,
) -> tl.tensor:
    """Where the `wanted` exact tokens lie. The table wraps around, but they span at most one lap.

    Counting laps once, from the `earliest` position, spares each token a division.
    """
    laps = quotient(quotient(earliest, pool.block_tokens), pool.columns)
    position = position.to(tl.uint32)
    column = (position // pool.block_tokens).to(tl.int32) - laps * pool.columns
    column = tl.where(wanted, tl.where(column < pool.columns, column, column - pool.columns), 0)
    block = tl.load(pool.table + seq.to(tl.int64) * pool.table_stride + column).to(tl.uint32)
    inside = (position % pool.block_tokens).to(tl.int32) * pool.token_stride
    head_data = pool.data + head.to(tl.int64) * pool.head_stride
    return head_data + block.to(tl.int64) * pool.block_stride + inside


@triton.jit
def start_loads() -> None:
    """Make the loads so far wait for memory together. A barrier does not wait for them itself.

    ptxas would otherwise move some down to their first use, where each would wait alone.
    """
    tl.debug_barrier()


@triton.jit
def release_next_launch(OVERLAP: tl.constexpr) -> None:
    """Let the layer's next kernel start early, by programmatic dependent launch."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def await_previous_launch(OVERLAP: tl.constexpr) -> None:
    """Until this, a kernel may not write, nor read what the layer's earlier kernels write."""
    if OVERLAP:
        gdc_wait()


@triton.jit
def prefetch(address: tl.tensor) -> None:
    """Bring an address into the L2 cache. It is only a hint, and need not be valid."""
    asm: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(asm, "=r,l", [address.to(tl.int64)], tl.int32, is_pure=False, pack=1)


@triton.jit
def load_fields(start: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The consecutive fields of a record."""
    fields = ()
    for i in tl.static_range(COUNT):
        fields += (tl.load(start + i),)
    return fields


@triton.jit
def new_tokens(sequences: Sequences, seq: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row of a sequence's first new token, that token's position, and how many there are."""
    origin, length = tl.load(sequences.query_starts), tl.load(sequences.seq_lens + seq)
    first, end = tl.load(sequences.query_starts + seq), tl.load(sequences.query_starts + seq + 1)
    start_loads()
    return first - origin, length - (end - first), end - first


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
