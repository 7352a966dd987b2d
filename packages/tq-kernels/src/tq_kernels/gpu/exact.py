"""Attention over the exact tokens: the sinks, the recent window, and the step's own tokens."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tq_kernels.gpu.arithmetic import (
    pinned,
    soft_capped,
    softmax_step,
)
from tq_kernels.gpu.memory import (
    NO_SCORE,
    ExactTokens,
    Results,
    Rows,
    Sequences,
    Softmax,
    load_vectors,
    new_tokens,
    oldest_seen,
    padded,
    row_at,
    token_at,
)


class _Queries(NamedTuple):
    chunks: Any
    position: Any


class _Items(NamedTuple):
    """The sinks from `oldest` on, then the positions from `first` up to `end`, numbered as one run.

    A decode step thus gathers all its exact tokens in one tile, and waits for memory once.
    """

    oldest: Any
    num_sinks: Any
    first: Any
    num_stored: Any
    """The items before the first new token."""
    end: Any
    token_shift: Any
    """What to add to a new token's position to get its index in the step."""


class _Running(NamedTuple):
    """The state of an online softmax."""

    total: Any
    row_max: Any
    row_sum: Any


@triton.jit
def attend_exact(
    results: Results,
    query: Rows,
    tokens: ExactTokens,
    softmax: Softmax,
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
    """Fill `results [kv_heads, num_rows]` for `ROWS` of a sequence's rows."""
    sequences = tokens.sequences
    exact_start = tl.load(sequences.exact_starts + seq)
    token, start, count = new_tokens(sequences, seq)
    if first_row < count * GROUP:
        row = first_row + tl.arange(0, ROWS)
        live = row < count * GROUP
        starts = row_at(query, token + row // GROUP, kv_head * GROUP + row % GROUP)
        queries = _Queries(_load_chunks(starts, live, KEYS.dim), start + row // GROUP)
        state = _Running(
            tl.zeros((ROWS, padded(VALUES.dim)), tl.float32),
            tl.full((ROWS,), NO_SCORE, tl.float32),
            tl.zeros((ROWS,), tl.float32),
        )

        oldest = oldest_seen(sequences, start + first_row // GROUP)
        num_sinks = tl.maximum(tl.minimum(sequences.num_sinks, exact_start) - oldest, 0)
        first = tl.maximum(oldest, exact_start)
        end = start + tl.minimum((first_row + ROWS - 1) // GROUP + 1, count)
        num_stored = num_sinks + tl.maximum(start - first, 0)
        run = _Items(oldest, num_sinks, first, num_stored, end, token - start)
        # A few new tokens ride along in the last tile, or fill one if nothing is stored.
        num_gathered = (num_stored // TILE + 1) * TILE
        for first_item in tl.range(0, num_gathered, TILE, num_stages=1):
            position, key_starts, value_starts = _locate(
                tokens, run, seq, kv_head, first_item, VALUES.offset, TILE, THREADS
            )
            keys = _load_chunks(key_starts, None, KEYS.dim)
            values = _load_values(value_starts, keys, VALUES)
            keys, values = [pinned(chunk) for chunk in keys], pinned(values)
            state = _absorb(state, _pin(queries), sequences, softmax, keys, values, position)

        queries = _pin(queries)
        for first_position in range(first + num_gathered - num_sinks, end, TILE):
            position = first_position + tl.arange(0, TILE)
            own = token + tl.minimum(position, end - 1) - start
            keys = _load_chunks(row_at(tokens.key, own, kv_head), None, KEYS.dim)
            values = _load_values(row_at(tokens.value, own, kv_head), keys, VALUES)
            state = _absorb(state, queries, sequences, softmax, keys, values, position)

        index = kv_head.to(tl.int64) * num_rows + token * GROUP + row
        entries = tl.arange(0, padded(VALUES.dim))[None, :]
        tl.store(results.lse + index, state.row_max + tl.log2(state.row_sum), live)
        tl.store(
            results.vectors + index[:, None] * VALUES.dim + entries,
            state.total * (1 / state.row_sum)[:, None],
            live[:, None] & (entries < VALUES.dim),
        )


@triton.jit
def _position(run: _Items, item: tl.tensor) -> tl.tensor:
    return tl.where(item < run.num_sinks, run.oldest + item, run.first + item - run.num_sinks)


@triton.jit
def _locate(
    tokens: ExactTokens,
    run: _Items,
    seq: tl.tensor,
    kv_head: tl.tensor,
    first_item: tl.tensor,
    VALUE_OFFSET: tl.constexpr,
    TILE: tl.constexpr,
    THREADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's positions, and where its keys and values start. Items past the end repeat the last.

    Items are repeated to make as many as there are threads. Each thread then looks up one, where
    it would otherwise look up every item that it later loads a part of, one after another.
    """
    item = first_item + tl.arange(0, THREADS) // (THREADS // TILE)
    position, is_sink, is_new = _position(run, item), item < run.num_sinks, item >= run.num_stored
    stored = tl.where(
        is_sink,
        token_at(tokens.sinks, seq, kv_head, position, is_sink, 0),
        token_at(tokens.recent, seq, kv_head, position, ~is_sink & ~is_new, run.first),
    )
    own = tl.minimum(position, run.end - 1) + run.token_shift
    key_starts = tl.where(is_new, row_at(tokens.key, own, kv_head), stored)
    value_starts = tl.where(is_new, row_at(tokens.value, own, kv_head), stored + VALUE_OFFSET)
    return (
        _position(run, first_item + tl.arange(0, TILE)),
        _one_copy(key_starts, TILE, tokens.alignment),
        _one_copy(value_starts, TILE, tokens.alignment),
    )


@triton.jit
def _one_copy(starts: tl.tensor, TILE: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    addresses = tl.max(starts.to(tl.int64).reshape(TILE, starts.shape[0] // TILE), 1)
    return tl.multiple_of(addresses.to(starts.dtype), ALIGNMENT)


@triton.jit
def _pin(queries: _Queries) -> _Queries:
    return _Queries([pinned(chunk) for chunk in queries.chunks], queries.position)


@triton.jit
def _load_chunks(starts: tl.tensor, live: tl.tensor | None, DIM: tl.constexpr) -> tl.tuple:
    """Vectors cut into chunks whose sizes are powers of two: 576 is 512 and 64, not 1,024."""
    chunks = ()
    for bit in tl.static_range(4, 12):
        if DIM >> bit & 1:
            chunks += (load_vectors(starts + (DIM >> bit + 1 << bit + 1), live, 1 << bit),)
    return chunks


@triton.jit
def _load_values(starts: tl.tensor, keys: tl.tuple, VALUES: tl.constexpr) -> tl.tensor:
    """MLA's values are usually the keys' largest chunk, which is their leading one."""
    if VALUES.offset == 0 and keys[len(keys) - 1].shape[1] == VALUES.dim:
        values = keys[len(keys) - 1]
    else:
        values = load_vectors(starts, None, VALUES.dim)
    return values


@triton.jit
def _absorb(
    state: _Running,
    queries: _Queries,
    sequences: Sequences,
    softmax: Softmax,
    keys: tl.tuple,
    values: tl.tensor,
    position: tl.tensor,
) -> _Running:
    """Add a tile of tokens, which each query sees if they are at or before its own position."""
    scores = tl.zeros((state.total.shape[0], values.shape[0]), tl.float32)
    for chunk in tl.static_range(len(keys)):
        scores = tl.dot(queries.chunks[chunk], keys[chunk].T, scores, "tf32x3")
    scores *= softmax.scale
    if softmax.is_capped:
        scores = soft_capped(scores, softmax.soft_cap)
    visible = position[None, :] <= queries.position[:, None]
    if sequences.slides:
        visible &= position[None, :] >= oldest_seen(sequences, queries.position)[:, None]
    weights, decay, row_max = softmax_step(
        tl.where(visible, scores, -float("inf")), state.row_max, 1
    )
    total = tl.dot(weights.to(values.dtype), values, state.total * decay[:, None], "tf32x3")
    return _Running(total, row_max, state.row_sum * decay + tl.sum(weights, 1))
