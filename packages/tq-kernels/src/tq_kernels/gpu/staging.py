"""The part of a store that cannot wait: copy the exact tokens, and queue the rest for the encoder.

The queue gets its own copy of the new tokens, since the model reuses its buffers and the exact
window may be too short to hold them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tq_kernels.gpu.memory import (
    PAGE_TOKENS,
    ExactTokens,
    load_vectors,
    new_tokens,
    padded,
    row_at,
    token_at,
)

STAGED_VECTORS = tl.constexpr(16)


class QueueEntry(NamedTuple):
    """One layer's new tokens in the encoder's queue. On the device the fields are int64."""

    segments: Any
    vectors: Any
    slots: Any
    """These three are the addresses of the tensors of a `Staging`."""
    num_tokens: Any


ENTRY_FIELDS = tl.constexpr(len(QueueEntry._fields))


class Staging(NamedTuple):
    """Where a layer's new tokens wait.

    The kernel writes `entry` itself, so the host copies nothing and a CUDA graph can replay it.
    """

    entry: Any
    segments: Any
    """The layer's `SegmentRecord`s."""
    vectors: Any
    """`[tokens, kv_heads, dim]`, laid out as exact tokens are."""
    slots: Any
    """For each token, its block times `PAGE_TOKENS` plus its place in the page."""
    page_table: Any


@triton.jit(do_not_specialize=["num_seqs", "page_table_stride"])
def stage_step(
    staging: Staging,
    tokens: ExactTokens,
    num_seqs: tl.tensor,
    page_table_stride: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    KV_HEADS: tl.constexpr,
) -> None:
    """A store with no attention beside it."""
    program = tl.program_id(0)
    stage_tokens(staging, tokens, program, num_seqs, page_table_stride, KEYS, VALUES, KV_HEADS)


@triton.jit
def stage_tokens(
    staging: Staging,
    tokens: ExactTokens,
    program: tl.tensor,
    num_seqs: tl.tensor,
    page_table_stride: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    KV_HEADS: tl.constexpr,
) -> None:
    """Each program takes `STAGED_VECTORS` of one sequence's new tokens times its KV heads."""
    sequences, seq, first = (
        tokens.sequences,
        program % num_seqs,
        program // num_seqs * STAGED_VECTORS,
    )
    first_token, start, count = new_tokens(sequences, seq)
    if program == 0:
        entry = QueueEntry(
            staging.segments.to(tl.int64),
            staging.vectors.to(tl.int64),
            staging.slots.to(tl.int64),
            tl.load(sequences.query_starts + num_seqs) - tl.load(sequences.query_starts),
        )
        for i in tl.static_range(ENTRY_FIELDS):
            tl.store(staging.entry + i, entry[i])
    if first < count * KV_HEADS:
        vector = first + tl.arange(0, STAGED_VECTORS)
        offset, head = vector // KV_HEADS, vector % KV_HEADS
        token, position, live = first_token + offset, start + offset, offset < count
        keys = load_vectors(row_at(tokens.key, token, head), live, KEYS.dim)
        if VALUES.offset > 0:
            values = load_vectors(row_at(tokens.value, token, head), live, VALUES.dim)
        column = seq.to(tl.int64) * page_table_stride + position // PAGE_TOKENS
        block = tl.load(staging.page_table + column, live, 0).to(tl.int64)

        first_recent = start + tl.maximum(
            count - tokens.recent.columns * tokens.recent.block_tokens, 0
        )
        is_recent = live & (position >= first_recent)
        is_sink = live & (position < sequences.num_sinks)
        TOKEN_DIM: tl.constexpr = max(KEYS.dim, VALUES.offset + VALUES.dim)
        copies = (
            (staging.vectors + (token.to(tl.int64) * KV_HEADS + head) * TOKEN_DIM, live),
            (token_at(tokens.recent, seq, head, position, is_recent, first_recent), is_recent),
            (token_at(tokens.sinks, seq, head, position, is_sink, 0), is_sink),
        )
        for i in tl.static_range(len(copies)):
            target, wanted = copies[i]
            _store_vectors(target, keys, wanted, KEYS.dim)
            if VALUES.offset > 0:
                _store_vectors(target + VALUES.offset, values, wanted, VALUES.dim)
        slot = block * PAGE_TOKENS + position % PAGE_TOKENS
        tl.store(staging.slots + token, slot, live & (head == 0))


@triton.jit
def _store_vectors(
    starts: tl.tensor, vectors: tl.tensor, live: tl.tensor, DIM: tl.constexpr
) -> None:
    entries = tl.arange(0, padded(DIM))[None, :]
    tl.store(starts[:, None] + entries, vectors, live[:, None] & (entries < DIM))
