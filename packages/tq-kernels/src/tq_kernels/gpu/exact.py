"""Implements attention over the exact tokens: the sinks, the recent window and the new tokens."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tq_kernels.gpu.arithmetic import (
    apply_soft_cap,
    pin_in_registers,
    softmax_step,
)
from tq_kernels.gpu.memory import (
    NO_SCORE,
    ExactTokens,
    PartialAttention,
    Sequences,
    SoftmaxParams,
    StridedTensor,
    load_vectors,
    new_tokens,
    padded,
    row_at,
    token_at,
    window_start,
)


class _QueryTile(NamedTuple):
    """Holds a block of queries as chunks from `_load_chunks`, with each query's position."""

    chunks: Any
    position: Any


class _ExactRange(NamedTuple):
    """Numbers the exact tokens that a block of queries sees as consecutive *items*.

    The sinks from `oldest` on come first, then the positions from `first` up to `end`. A decode
    step thus gathers all its exact tokens in one tile, and waits for memory only once.

    A decode step thus gathers all its exact tokens in one tile, and waits for memory once.
    """

    oldest: Any
    num_sinks: Any
    first: Any
    num_stored: Any
    """This many items come before the first new token."""
    end: Any
    token_shift: Any
    """Adding this to a new token's position gives its index in the step."""


class _SoftmaxState(NamedTuple):
    """Holds the unnormalised output and the statistics of an online softmax."""

    acc: Any
    row_max: Any
    row_sum: Any


@triton.jit
def attend_exact(
    results: PartialAttention,
    query: StridedTensor,
    tokens: ExactTokens,
    softmax: SoftmaxParams,
    seq: tl.tensor,
    kv_head: tl.tensor,
    first_row: tl.tensor,
    num_rows: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Fills `results [num_kv_heads, num_rows]` for `ROWS` of one sequence's rows."""
    sequences = tokens.sequences
    exact_start = tl.load(sequences.exact_starts + seq)
    token, start, count = new_tokens(sequences, seq)
    if first_row < count * GROUP:
        row = first_row + tl.arange(0, ROWS)
        valid = row < count * GROUP
        starts = row_at(query, token + row // GROUP, kv_head * GROUP + row % GROUP)
        queries = _QueryTile(_load_chunks(starts, valid, KEYS.dim), start + row // GROUP)
        state = _SoftmaxState(
            tl.zeros((ROWS, padded(VALUES.dim)), tl.float32),
            tl.full((ROWS,), NO_SCORE, tl.float32),
            tl.zeros((ROWS,), tl.float32),
        )

        oldest = window_start(sequences, start + first_row // GROUP)
        num_sinks = tl.maximum(tl.minimum(sequences.num_sinks, exact_start) - oldest, 0)
        first = tl.maximum(oldest, exact_start)
        end = start + tl.minimum((first_row + ROWS - 1) // GROUP + 1, count)
        num_stored = num_sinks + tl.maximum(start - first, 0)
        items = _ExactRange(oldest, num_sinks, first, num_stored, end, token - start)
        # The first new tokens fill up the last gathered tile. There is always at least one tile.
        num_gathered = (num_stored // TILE + 1) * TILE
        for first_item in tl.range(0, num_gathered, TILE, num_stages=1):
            position, key_starts, value_starts = _locate(
                tokens, items, seq, kv_head, first_item, VALUES.offset, TILE, THREADS
            )
            keys = _load_chunks(key_starts, None, KEYS.dim)
            values = _load_values(value_starts, keys, VALUES)
            keys, values = [pin_in_registers(chunk) for chunk in keys], pin_in_registers(values)
            state = _attend_tile(state, _pin(queries), sequences, softmax, keys, values, position)

        queries = _pin(queries)
        for first_position in range(first + num_gathered - num_sinks, end, TILE):
            position = first_position + tl.arange(0, TILE)
            step_token = token + tl.minimum(position, end - 1) - start
            keys = _load_chunks(row_at(tokens.key, step_token, kv_head), None, KEYS.dim)
            values = _load_values(row_at(tokens.value, step_token, kv_head), keys, VALUES)
            state = _attend_tile(state, queries, sequences, softmax, keys, values, position)

        index = kv_head.to(tl.int64) * num_rows + token * GROUP + row
        entries = tl.arange(0, padded(VALUES.dim))[None, :]
        tl.store(results.lse + index, state.row_max + tl.log2(state.row_sum), valid)
        tl.store(
            results.vectors + index[:, None] * VALUES.dim + entries,
            state.acc * (1 / state.row_sum)[:, None],
            valid[:, None] & (entries < VALUES.dim),
        )


@triton.jit
def _position(items: _ExactRange, item: tl.tensor) -> tl.tensor:
    return tl.where(
        item < items.num_sinks, items.oldest + item, items.first + item - items.num_sinks
    )


@triton.jit
def _locate(
    tokens: ExactTokens,
    items: _ExactRange,
    seq: tl.tensor,
    kv_head: tl.tensor,
    first_item: tl.tensor,
    VALUE_OFFSET: tl.constexpr,
    TILE: tl.constexpr,
    THREADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's positions, and pointers to its keys and values.

    Items past the end repeat the last one.

    Items are repeated to make as many as there are threads. Each thread then looks up one, where
    it would otherwise look up every item that it later loads a part of, one after another.
    """
    item = first_item + tl.arange(0, THREADS) // (THREADS // TILE)
    position = _position(items, item)
    is_sink = item < items.num_sinks
    is_new = item >= items.num_stored
    stored = tl.where(
        is_sink,
        token_at(tokens.sinks, seq, kv_head, position, is_sink, 0),
        token_at(tokens.recent, seq, kv_head, position, ~is_sink & ~is_new, items.first),
    )
    step_token = tl.minimum(position, items.end - 1) + items.token_shift
    key_starts = tl.where(is_new, row_at(tokens.key, step_token, kv_head), stored)
    value_starts = tl.where(
        is_new, row_at(tokens.value, step_token, kv_head), stored + VALUE_OFFSET
    )
    return (
        _position(items, first_item + tl.arange(0, TILE)),
        _one_copy(key_starts, TILE, tokens.alignment),
        _one_copy(value_starts, TILE, tokens.alignment),
    )


@triton.jit
def _one_copy(starts: tl.tensor, TILE: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """Reduces the repeated pointers of `_locate` to one for each item."""
    addresses = tl.max(starts.to(tl.int64).reshape(TILE, starts.shape[0] // TILE), 1)
    return tl.multiple_of(addresses.to(starts.dtype), ALIGNMENT)


@triton.jit
def _pin(queries: _QueryTile) -> _QueryTile:
    return _QueryTile([pin_in_registers(chunk) for chunk in queries.chunks], queries.position)


@triton.jit
def _load_chunks(starts: tl.tensor, valid: tl.tensor | None, DIM: tl.constexpr) -> tl.tuple:
    """Loads vectors in chunks whose sizes are powers of two: 576 as 512 and 64, not 1,024."""
    chunks = ()
    for bit in tl.static_range(4, 12):
        if DIM >> bit & 1:
            chunks += (load_vectors(starts + (DIM >> bit + 1 << bit + 1), valid, 1 << bit),)
    return chunks


@triton.jit
def _load_values(starts: tl.tensor, keys: tl.tuple, VALUES: tl.constexpr) -> tl.tensor:
    """Loads the values, or for MLA reuses the keys' leading chunk if it is the whole value."""
    if VALUES.offset == 0 and keys[len(keys) - 1].shape[1] == VALUES.dim:
        values = keys[len(keys) - 1]
    else:
        values = load_vectors(starts, None, VALUES.dim)
    return values


@triton.jit
def _attend_tile(
    state: _SoftmaxState,
    queries: _QueryTile,
    sequences: Sequences,
    softmax: SoftmaxParams,
    keys: tl.tuple,
    values: tl.tensor,
    position: tl.tensor,
) -> _SoftmaxState:
    """Adds a tile of tokens to the softmax. A query sees those up to its own position."""
    scores = tl.zeros((state.acc.shape[0], values.shape[0]), tl.float32)
    for chunk in tl.static_range(len(keys)):
        scores = tl.dot(queries.chunks[chunk], keys[chunk].T, scores, "tf32x3")
    scores *= softmax.scale
    if softmax.has_soft_cap:
        scores = apply_soft_cap(scores, softmax.soft_cap)
    visible = position[None, :] <= queries.position[:, None]
    if sequences.has_sliding_window:
        visible &= position[None, :] >= window_start(sequences, queries.position)[:, None]
    weights, decay, row_max = softmax_step(
        tl.where(visible, scores, -float("inf")), state.row_max, 1
    )
    acc = tl.dot(weights.to(values.dtype), values, state.acc * decay[:, None], "tf32x3")
    return _SoftmaxState(acc, row_max, state.row_sum * decay + tl.sum(weights, 1))
