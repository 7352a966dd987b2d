"""Defines the kernels' grouped arguments and shared address arithmetic. Offsets are 64-bit."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tq_kernels import layout, paged

PAGE_TOKENS = tl.constexpr(layout.PAGE_TOKENS)
RUN = tl.constexpr(layout.WIDTH_MULTIPLE)
"""The codecs' maps are applied this many coordinates at a time, to bound on-chip memory."""
NO_SCORE = tl.constexpr(paged.NO_SCORE)
LOG2_E = tl.constexpr(math.log2(math.e))


class StridedTensor(NamedTuple):
    """Points to a `[tokens, heads, head_dim]` tensor whose last axis is contiguous."""

    data: Any
    token_stride: int
    head_stride: int


class PagePool(NamedTuple):
    """Points to a pool of pages.

    Its block table is a separate argument, so that kernels do not specialise on the table's width.
    """

    data: Any
    block_stride: int
    head_stride: int


class ExactPool(NamedTuple):
    """Points to a pool of exact tokens and to its block table."""

    data: Any
    block_stride: int
    head_stride: int
    token_stride: int
    block_tokens: tl.constexpr
    table: Any
    table_stride: int
    columns: int


class Sequences(NamedTuple):
    """Holds the lengths of a `Batch`, and the layer's limits on which tokens a query sees."""

    query_starts: Any
    seq_lens: Any
    exact_starts: Any
    num_sinks: int
    sliding_window: int
    has_sliding_window: tl.constexpr


class ExactTokens(NamedTuple):
    """Points to a layer's exact tokens: the step's keys and values, and two pools of older ones."""

    key: StridedTensor
    value: StridedTensor
    recent: ExactPool
    sinks: ExactPool
    sequences: Sequences
    alignment: tl.constexpr
    """Every vector is aligned to this many bytes, which the compiler cannot infer across pools."""


class SoftmaxParams(NamedTuple):
    """Holds a `Scoring` with `scale` and `soft_cap` in base two. Flags compile out unused parts."""

    scale: float
    soft_cap: float
    sink_logits: Any
    has_soft_cap: tl.constexpr
    has_sinks: tl.constexpr


class CodecTensors(NamedTuple):
    """Points to the tensors of a codec that attention needs."""

    mean: Any
    synthesis: Any


class VectorLayout(NamedTuple):
    """Describes the keys or the values at compile time."""

    dim: int
    width: int
    offset: int
    """The vector starts here in an exact token. Values at zero are the keys' leading part."""
    placements: tuple[layout.Placement, ...]


class PartialAttention(NamedTuple):
    """Holds attention over some of the tokens: normalised `[..., dim]` vectors and base-two lse."""

    vectors: Any
    lse: Any


class MappedQueries(NamedTuple):
    """Holds scaled queries in the keys' mapped space, as float32 `[num_kv_heads, rows, width]`.

    `offsets [num_kv_heads, rows]` holds the score of the keys' mean, which all coded tokens share.
    """

    vectors: Any
    offsets: Any


@triton.constexpr_function
def padded(size: int) -> int:
    """Returns the smallest block size that holds `size` entries and that `tl.dot` accepts."""
    return max(16, 1 << (size - 1).bit_length())


@triton.constexpr_function
def placement(vector_layout: VectorLayout, segment: int) -> layout.Placement:
    """Returns a segment's placement. Triton 3.6 cannot pass on the result of plain indexing."""
    return vector_layout.placements[segment]


@triton.jit
def unsigned_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Divides non-negative operands, in half the instructions of signed division."""
    return (tl.cast(a, tl.uint32) // tl.cast(b, tl.uint32)).to(tl.int32)


@triton.jit
def row_at(tensor: StridedTensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Returns pointers to the vectors of the given tokens and heads."""
    return (
        tensor.data
        + token.to(tl.int64) * tensor.token_stride
        + head.to(tl.int64) * tensor.head_stride
    )


@triton.jit
def token_at(
    pool: ExactPool,
    seq: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    valid: tl.tensor,
    earliest: tl.tensor,
) -> tl.tensor:
    """Returns pointers to the exact tokens at the `valid` positions.

    The block table wraps around, but the positions span at most one pass over it. Counting the
    wraps once, from the `earliest` position, saves a division for each token.
    """
    wraps = unsigned_div(unsigned_div(earliest, pool.block_tokens), pool.columns)
    position = position.to(tl.uint32)
    column = (position // pool.block_tokens).to(tl.int32) - wraps * pool.columns
    column = tl.where(valid, tl.where(column < pool.columns, column, column - pool.columns), 0)
    block = tl.load(pool.table + seq.to(tl.int64) * pool.table_stride + column).to(tl.uint32)
    offset_in_block = (position % pool.block_tokens).to(tl.int32) * pool.token_stride
    head_data = pool.data + head.to(tl.int64) * pool.head_stride
    return head_data + block.to(tl.int64) * pool.block_stride + offset_in_block


@triton.jit
def issue_loads_together() -> None:
    """Makes all earlier loads start before this point, so that their latencies overlap.

    Otherwise ptxas moves some of them down to their first use, where each waits for memory alone.
    The barrier does not itself wait for the loads.
    """
    tl.debug_barrier()


@triton.jit
def release_next_launch(OVERLAP: tl.constexpr) -> None:
    """Lets the layer's next kernel start early, by programmatic dependent launch."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def await_previous_launch(OVERLAP: tl.constexpr) -> None:
    """Waits for the layer's earlier kernels.

    Before this call, a kernel must not write anything, nor read what those kernels write.
    """
    if OVERLAP:
        gdc_wait()


@triton.jit
def prefetch(address: tl.tensor) -> None:
    """Brings an address into the L2 cache. This is only a hint, so the address may be invalid."""
    asm: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(asm, "=r,l", [address.to(tl.int64)], tl.int32, is_pure=False, pack=1)


@triton.jit
def load_fields(start: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Loads the `COUNT` consecutive fields of a record."""
    fields = ()
    for i in tl.static_range(COUNT):
        fields += (tl.load(start + i),)
    return fields


@triton.jit
def new_tokens(sequences: Sequences, seq: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a sequence's first new token's index in the step, its position, and their count."""
    origin, length = tl.load(sequences.query_starts), tl.load(sequences.seq_lens + seq)
    first, end = tl.load(sequences.query_starts + seq), tl.load(sequences.query_starts + seq + 1)
    issue_loads_together()
    return first - origin, length - (end - first), end - first


@triton.jit
def load_vectors(starts: tl.tensor, valid: tl.tensor | None, DIM: tl.constexpr) -> tl.tensor:
    """Loads `[len(starts), padded(DIM)]`, with zeros in the padding and where not `valid`."""
    entries = tl.arange(0, padded(DIM))[None, :]
    mask = entries < DIM
    if valid is not None:
        mask = mask & valid[:, None]
    return tl.load(starts[:, None] + entries, mask, 0)


@triton.jit
def window_start(sequences: Sequences, position: tl.tensor) -> tl.tensor:
    """Returns the first position that the query at `position` attends to."""
    oldest = tl.zeros_like(position)
    if sequences.has_sliding_window:
        oldest = tl.maximum(position - sequences.sliding_window + 1, 0)
    return oldest
