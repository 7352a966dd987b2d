"""The first launch: map the queries, and in a whole step store the new tokens alongside."""

import triton
import triton.language as tl

from tq_kernels.gpu.encode import store_tokens
from tq_kernels.gpu.memory import RUN, Encoder, Exact, Maps, Pages, Rows, Sequences, row_at

MAP_COLUMNS = tl.constexpr(64)


@triton.jit(do_not_specialize=["num_rows", "num_seqs", "page_table_stride"])
def prepare(
    query: Rows,
    keys: Maps,
    mapped: tl.tensor,
    offsets: tl.tensor,
    scale: tl.tensor,
    key: Rows,
    value: Rows,
    key_encoder: Encoder,
    value_encoder: Encoder,
    pages: Pages,
    recent: Exact,
    sinks: Exact,
    sequences: Sequences,
    nearest: tl.tensor,
    num_rows: tl.tensor,
    num_seqs: tl.tensor,
    page_table_stride: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    MAP: tl.constexpr,
    STORE: tl.constexpr,
) -> None:
    """Without `MAP` the arguments up to `scale` are None; without `STORE`, those up to `nearest`.

    Grid: blocks of rows or tokens; KV heads; runs of mapped columns, then keys and values.
    """
    job = tl.program_id(2)
    if MAP:
        if (job * MAP_COLUMNS < KEYS.width) & (tl.program_id(0) * ROWS < num_rows):
            _map_queries(query, keys, mapped, offsets, scale, num_rows, KEYS, GROUP, ROWS)
        job -= (KEYS.width + MAP_COLUMNS - 1) // MAP_COLUMNS
    if STORE:  # noqa: SIM102 (this test is made at compile time, the next is not)
        if job >= 0:
            sides = (key, value, key_encoder, value_encoder)
            pools = (pages, recent, sinks, sequences, nearest)
            store_tokens(*sides, *pools, page_table_stride, num_seqs, job, KEYS, VALUES)


@triton.jit
def _map_queries(
    query: Rows,
    keys: Maps,
    mapped: tl.tensor,
    offsets: tl.tensor,
    scale: tl.tensor,
    num_rows: tl.tensor,
    KEYS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Fill `mapped [tokens, heads, width]`, and `offsets` with the score of the keys' mean."""
    row, kv_head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    columns = tl.program_id(2) * MAP_COLUMNS + tl.arange(0, MAP_COLUMNS)[None, :]
    token, head, live = row // GROUP, kv_head * GROUP + row % GROUP, row < num_rows
    queries = row_at(query, token, head)[:, None] + tl.arange(0, RUN)[None, :]
    directions = (
        keys.synthesis + (kv_head * KEYS.width + columns) * KEYS.dim + tl.arange(0, RUN)[:, None]
    )
    result = tl.zeros((ROWS, MAP_COLUMNS), tl.float32)
    offset = tl.zeros((ROWS, RUN), tl.float32)
    for first in range(0, KEYS.dim, RUN):
        run = tl.load(queries + first, live[:, None], 0).to(tl.float32)
        result = tl.dot(run, tl.load(directions + first, columns < KEYS.width, 0), result, "tf32x3")
        offset += run * tl.load(keys.mean + kv_head * KEYS.dim + first + tl.arange(0, RUN)[None, :])
    index = token.to(tl.int64) * (tl.num_programs(1) * GROUP) + head
    target = mapped + index[:, None] * KEYS.width + columns
    tl.store(target, (result * scale).to(tl.bfloat16), live[:, None] & (columns < KEYS.width))
    tl.store(offsets + index, tl.sum(offset, 1) * scale, live & (tl.program_id(2) == 0))
