"""The last launch: merge the splits, go on over the exact tokens, and map the result back."""

import triton
import triton.language as tl

from tq_kernels.gpu.memory import (
    LOG2_E,
    NO_SCORE,
    RUN,
    Exact,
    Maps,
    Rows,
    Sequences,
    Softmax,
    load_vectors,
    new_tokens,
    oldest_seen,
    padded,
    row_at,
    soft_capped,
    split_pages,
    token_at,
)


@triton.jit(do_not_specialize=["splits"])
def finish_attention(
    query: Rows,
    key: Rows,
    value: Rows,
    out: Rows,
    values: Maps,
    recent: Exact,
    sinks: Exact,
    sequences: Sequences,
    softmax: Softmax,
    partials: tl.tensor,
    log_totals: tl.tensor,
    splits: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Grid: blocks of rows; KV heads; sequences."""
    first_row, kv_head, seq = tl.program_id(0) * ROWS, tl.program_id(1), tl.program_id(2)
    token, start, count = new_tokens(sequences, seq)
    if first_row >= count * GROUP:
        return
    row = first_row + tl.arange(0, ROWS)
    offset, head, live = row // GROUP, kv_head * GROUP + row % GROUP, row < count * GROUP

    # One 64-bit base and small offsets from it take half the registers of 64-bit offsets.
    heads = tl.num_programs(1) * GROUP
    base = (token + first_row // GROUP).to(tl.int64) * heads * splits
    partials, log_totals = partials + base * VALUES.width, log_totals + base
    index = ((offset - first_row // GROUP) * heads + head) * splits
    active = split_pages(sequences, seq, start, splits)[2]
    coded_peak, coded_total = _merge(
        partials, log_totals, index, live, active, VALUES.width, SPLITS
    )

    queries = _load_pieces(row_at(query, token + offset, head), live, KEYS.dim)
    state = (tl.zeros((ROWS, padded(VALUES.dim)), tl.float32), coded_peak, coded_total)
    asking = (queries, start + offset)
    oldest = oldest_seen(sequences, start + first_row // GROUP)
    exact_start = tl.load(sequences.exact_starts + seq)
    span = (oldest, tl.minimum(sequences.num_sinks, exact_start))
    state = _absorb_stored(
        state, asking, sequences, softmax, sinks, seq, kv_head, span, KEYS, VALUES, 16
    )
    span = (tl.maximum(oldest, exact_start), start)
    state = _absorb_stored(
        state, asking, sequences, softmax, recent, seq, kv_head, span, KEYS, VALUES, min(32, TILE)
    )
    visible = tl.minimum((first_row + ROWS - 1) // GROUP + 1, count)
    for first in range(tl.maximum(oldest - start, 0), visible, TILE):
        item = first + tl.arange(0, TILE)
        source = token + tl.minimum(item, count - 1)
        k = _load_pieces(row_at(key, source, kv_head), None, KEYS.dim)
        v = load_vectors(row_at(value, source, kv_head), None, VALUES.dim)
        state = _absorb(
            state, asking, sequences, softmax, k, v, start + item, item[None, :] <= offset[:, None]
        )

    output, peak, total = state
    if softmax.has_sinks:
        total += tl.exp2(tl.load(softmax.sink_logits + head) * LOG2_E - peak)
    share = tl.exp2(coded_peak - peak)
    output = _unmap(output, partials + index * VALUES.width, share, live, values, kv_head, VALUES)
    entries = tl.arange(0, padded(VALUES.dim))[None, :]
    mean = tl.load(values.mean + kv_head * VALUES.dim + entries, entries < VALUES.dim, 0)
    result = (output + (share * coded_total)[:, None] * mean) * (1 / total)[:, None]
    target = row_at(out, token + offset, head)[:, None] + entries
    tl.store(target, result.to(out.data.dtype.element_ty), live[:, None] & (entries < VALUES.dim))


@triton.jit
def _merge(
    partials: tl.tensor,
    log_totals: tl.tensor,
    index: tl.tensor,
    live: tl.tensor,
    active: tl.tensor,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tuple:
    """Sum the `active` splits into the first one's place, and return their peak and total."""
    columns = tl.arange(0, padded(WIDTH))[None, None, :]
    output = tl.zeros((live.shape[0], padded(WIDTH)), tl.float32)
    peak, total = tl.full(live.shape, NO_SCORE, tl.float32), tl.zeros(live.shape, tl.float32)
    for first in tl.range(0, active, SPLITS, num_stages=1):
        split = first + tl.arange(0, SPLITS)[:, None]
        slot, real = index[None, :] + split, live[None, :] & (split < active)
        logs = tl.load(log_totals + slot, real, -float("inf"))
        source = partials + slot[:, :, None] * WIDTH + columns
        parts = tl.load(source, real[:, :, None] & (columns < WIDTH), 0)
        new_peak = tl.maximum(peak, tl.max(logs, 0))
        shares, decay = tl.exp2(logs - new_peak[None, :]), tl.exp2(peak - new_peak)
        output = output * decay[:, None] + tl.sum(parts * shares[:, :, None], 0)
        peak, total = new_peak, total * decay + tl.sum(shares, 0)
    # Going through memory is the cheap way to slice a tensor's columns, which `_unmap` needs.
    entries = tl.arange(0, padded(WIDTH))[None, :]
    tl.debug_barrier()
    tl.store(partials + index[:, None] * WIDTH + entries, output, live[:, None] & (entries < WIDTH))
    tl.debug_barrier()
    return peak, total


@triton.jit
def _unmap(
    output: tl.tensor,
    coded: tl.tensor,
    share: tl.tensor,
    live: tl.tensor,
    maps: Maps,
    kv_head: tl.tensor,
    VALUES: tl.constexpr,
) -> tl.tensor:
    """`output + share * coded @ synthesis`, where `coded` points to each row's vector."""
    for first in range(0, VALUES.width, RUN):
        columns = first + tl.arange(0, RUN)
        starts = maps.synthesis + (kv_head * VALUES.width + columns) * VALUES.dim
        directions = load_vectors(starts, None, VALUES.dim)
        run = tl.load(coded[:, None] + columns[None, :], live[:, None], 0) * share[:, None]
        output = tl.dot(run, directions, output, "tf32")
    return output


@triton.jit
def _load_pieces(starts: tl.tensor, live: tl.tensor | None, DIM: tl.constexpr) -> tl.tuple:
    """Vectors cut into pieces whose sizes are powers of two: 576 is 512 and 64, not 1,024."""
    pieces = ()
    for bit in tl.static_range(4, 12):
        if DIM >> bit & 1:
            pieces += (load_vectors(starts + (DIM >> bit + 1 << bit + 1), live, 1 << bit),)
    return pieces


@triton.jit
def _absorb_stored(
    state: tl.tuple,
    asking: tl.tuple,
    sequences: Sequences,
    softmax: Softmax,
    pool: Exact,
    seq: tl.tensor,
    kv_head: tl.tensor,
    span: tl.tuple,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    for first in tl.range(span[0], span[1], TILE, num_stages=1):
        position = first + tl.arange(0, TILE)
        stored = token_at(pool, seq, kv_head, tl.minimum(position, span[1] - 1), True)
        k = _load_pieces(stored, None, KEYS.dim)
        v = load_vectors(stored + VALUES.offset, None, VALUES.dim)
        state = _absorb(
            state, asking, sequences, softmax, k, v, position, position[None, :] < span[1]
        )
    return state


@triton.jit
def _absorb(
    state: tl.tuple,
    asking: tl.tuple,
    sequences: Sequences,
    softmax: Softmax,
    keys: tl.tuple,
    values: tl.tensor,
    position: tl.tensor,
    visible: tl.tensor,
) -> tl.tuple:
    """One step of the online softmax (Milakov and Gimelshein, 2018; FlashAttention)."""
    output, peak, total = state
    queries, own_position = asking
    scores = tl.zeros((output.shape[0], values.shape[0]), tl.float32)
    for piece in tl.static_range(len(keys)):
        scores = tl.dot(queries[piece], keys[piece].T, scores, "tf32x3")
    scores *= softmax.scale
    if softmax.is_capped:
        scores = soft_capped(scores, softmax.soft_cap)
    if sequences.slides:
        visible &= position[None, :] >= oldest_seen(sequences, own_position)[:, None]
    scores = tl.where(visible, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    output = tl.dot(weights.to(values.dtype), values, output * decay[:, None], "tf32x3")
    return output, new_peak, total * decay + tl.sum(weights, 1)
