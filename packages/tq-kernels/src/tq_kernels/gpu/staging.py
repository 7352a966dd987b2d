"""Implements the immediate part of a store: it copies exact tokens and queues the new ones.

The queue gets its own copy of the new tokens, since the model reuses its buffers and the exact
window may be too short to hold them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tq_kernels.gpu.launch import cdiv
from tq_kernels.gpu.memory import (
    PAGE_TOKENS,
    ExactTokens,
    load_vectors,
    new_tokens,
    padded,
    row_at,
    token_at,
)
from tq_kernels.paged import Batch, LayerCache

STAGED_VECTORS = tl.constexpr(16)


class QueueEntry(NamedTuple):
    """Describes one layer's tokens in the encoder's queue. On the device the fields are int64."""

    segments: Any
    vectors: Any
    slots: Any
    """These three are the addresses of the tensors of a `Staging`."""
    num_tokens: Any


ENTRY_FIELDS = tl.constexpr(len(QueueEntry._fields))


class Staging(NamedTuple):
    """Points to the buffers in which a layer's new tokens wait for the encoder.

    The kernel writes `entry` itself, so the host copies nothing and a CUDA graph can replay it.
    """

    entry: Any
    segments: Any
    """This holds the layer's `SegmentRecord`s."""
    vectors: Any
    """This holds the tokens as `[tokens, num_kv_heads, dim]`, laid out like exact tokens."""
    slots: Any
    """This is the slot mapping: each token's block times `PAGE_TOKENS`, plus its offset."""
    page_table: Any


def count_staging_programs(cache: LayerCache, batch: Batch) -> int:
    """Returns the number of programs that `stage_tokens` needs for a batch."""
    return batch.size * cdiv(batch.max_query_len * cache.num_kv_heads, STAGED_VECTORS.value)


@triton.jit(do_not_specialize=["num_seqs", "page_table_stride"])
def stage_step(
    staging: Staging,
    tokens: ExactTokens,
    num_seqs: tl.tensor,
    page_table_stride: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
) -> None:
    """Stages the new tokens in a launch of its own, for a store without attention."""
    program = tl.program_id(0)
    stage_tokens(staging, tokens, program, num_seqs, page_table_stride, KEYS, VALUES, NUM_KV_HEADS)


@triton.jit
def stage_tokens(
    staging: Staging,
    tokens: ExactTokens,
    program: tl.tensor,
    num_seqs: tl.tensor,
    page_table_stride: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
) -> None:
    """Copies `STAGED_VECTORS` of a sequence's (token, KV head) pairs to the queue and the pools."""
    sequences = tokens.sequences
    seq = program % num_seqs
    first = program // num_seqs * STAGED_VECTORS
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
    if first < count * NUM_KV_HEADS:
        vector = first + tl.arange(0, STAGED_VECTORS)
        offset, head = vector // NUM_KV_HEADS, vector % NUM_KV_HEADS
        token, position, valid = first_token + offset, start + offset, offset < count
        keys = load_vectors(row_at(tokens.key, token, head), valid, KEYS.dim)
        if VALUES.offset > 0:
            values = load_vectors(row_at(tokens.value, token, head), valid, VALUES.dim)
        column = seq.to(tl.int64) * page_table_stride + position // PAGE_TOKENS
        block = tl.load(staging.page_table + column, valid, 0).to(tl.int64)

        first_recent = start + tl.maximum(
            count - tokens.recent.columns * tokens.recent.block_tokens, 0
        )
        is_recent = valid & (position >= first_recent)
        is_sink = valid & (position < sequences.num_sinks)
        TOKEN_DIM: tl.constexpr = max(KEYS.dim, VALUES.offset + VALUES.dim)
        copies = (
            (staging.vectors + (token.to(tl.int64) * NUM_KV_HEADS + head) * TOKEN_DIM, valid),
            (token_at(tokens.recent, seq, head, position, is_recent, first_recent), is_recent),
            (token_at(tokens.sinks, seq, head, position, is_sink, 0), is_sink),
        )
        for i in tl.static_range(len(copies)):
            target, selected = copies[i]
            _store_vectors(target, keys, selected, KEYS.dim)
            if VALUES.offset > 0:
                _store_vectors(target + VALUES.offset, values, selected, VALUES.dim)
        slot = block * PAGE_TOKENS + position % PAGE_TOKENS
        tl.store(staging.slots + token, slot, valid & (head == 0))


@triton.jit
def _store_vectors(
    starts: tl.tensor, vectors: tl.tensor, valid: tl.tensor, DIM: tl.constexpr
) -> None:
    entries = tl.arange(0, padded(DIM))[None, :]
    tl.store(starts[:, None] + entries, vectors, valid[:, None] & (entries < DIM))
