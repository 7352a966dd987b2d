"""Implements a layer's first launch, which does all the work that needs no pages.

Its programs run side by side in three roles. Some attend to the exact tokens, some map the queries,
and, if the step also stores, the rest stage the new tokens for the encoder.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tq_kernels.gpu.arithmetic import (
    pin_in_registers,
    precise_dot,
    split_bfloat16,
    to_bfloat16,
)
from tq_kernels.gpu.exact import attend_exact
from tq_kernels.gpu.memory import (
    CodecTensors,
    ExactTokens,
    MappedQueries,
    PartialAttention,
    SoftmaxParams,
    StridedTensor,
    release_next_launch,
    row_at,
    unsigned_div,
)
from tq_kernels.gpu.staging import Staging, stage_tokens


class PrepareTiles(NamedTuple):
    """Holds the tile sizes for attending to exact tokens and for mapping queries."""

    exact_rows: int
    exact_tokens: int
    mapped_rows: int
    mapped_columns: int
    mapped_entries: int
    threads: int


@triton.jit(do_not_specialize=["num_rows", "num_seqs", "row_blocks", "page_table_stride"])
def prepare(
    mapped: MappedQueries,
    exact: PartialAttention,
    staging: Staging | None,
    query: StridedTensor,
    keys: CodecTensors,
    tokens: ExactTokens,
    softmax: SoftmaxParams,
    num_rows: tl.tensor,
    num_seqs: tl.tensor,
    row_blocks: tl.tensor,
    page_table_stride: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Runs the role that this program's index selects. The grid has one axis.

    No sequence has more than `row_blocks` blocks of `TILES.exact_rows` rows.
    """
    release_next_launch(OVERLAP)
    program = tl.program_id(0)
    COLUMN_RUNS: tl.constexpr = (KEYS.width + TILES.mapped_columns - 1) // TILES.mapped_columns
    num_exact = NUM_KV_HEADS * num_seqs * row_blocks
    num_mapping = NUM_KV_HEADS * COLUMN_RUNS * tl.cdiv(num_rows, TILES.mapped_rows)
    if program < num_exact:
        kv_head, program = program % NUM_KV_HEADS, program // NUM_KV_HEADS
        later_blocks = unsigned_div(program, num_seqs)
        # A chunk's last rows see the most tokens, so they start first.
        seq = program - later_blocks * num_seqs
        first_row = (row_blocks - 1 - later_blocks) * TILES.exact_rows
        attend_exact(
            exact,
            query,
            tokens,
            softmax,
            seq,
            kv_head,
            first_row,
            num_rows,
            KEYS,
            VALUES,
            GROUP,
            TILES.exact_rows,
            TILES.exact_tokens,
            TILES.threads,
        )
    elif program < num_exact + num_mapping:
        program -= num_exact
        kv_head, run = program % NUM_KV_HEADS, program // NUM_KV_HEADS % COLUMN_RUNS
        row = program // (NUM_KV_HEADS * COLUMN_RUNS) * TILES.mapped_rows
        row += tl.arange(0, TILES.mapped_rows)
        queries = row_at(query, row // GROUP, kv_head * GROUP + row % GROUP)
        index = kv_head.to(tl.int64) * num_rows + row
        _map_queries(
            mapped, index, row < num_rows, queries, keys, kv_head, run, softmax.scale, KEYS, TILES
        )
    elif staging is not None:
        program -= num_exact + num_mapping
        stage_tokens(
            staging, tokens, program, num_seqs, page_table_stride, KEYS, VALUES, NUM_KV_HEADS
        )


@triton.jit
def _map_queries(
    mapped: MappedQueries,
    index: tl.tensor,
    valid: tl.tensor,
    queries: tl.tensor,
    keys: CodecTensors,
    kv_head: tl.tensor,
    run: tl.tensor,
    scale: tl.tensor,
    KEYS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Fills one run of columns in the rows `index` of `mapped`, from the vectors at `queries`."""
    ROWS: tl.constexpr = TILES.mapped_rows
    COLUMNS: tl.constexpr = TILES.mapped_columns
    ENTRIES: tl.constexpr = TILES.mapped_entries
    columns = run * COLUMNS + tl.arange(0, COLUMNS)
    directions = keys.synthesis + (kv_head * KEYS.width + columns[:, None]) * KEYS.dim
    # The map is the left operand, so that the warps divide it between them.
    result = tl.zeros((COLUMNS, ROWS), tl.float32)
    offset = tl.zeros((ROWS,), tl.float32)
    for first in tl.range(0, KEYS.dim, ENTRIES, num_stages=3):
        entries = first + tl.arange(0, ENTRIES)[None, :]
        in_bounds = entries < KEYS.dim
        synthesis = tl.load(directions + entries, (columns < KEYS.width)[:, None] & in_bounds, 0)
        mean = tl.load(keys.mean + kv_head * KEYS.dim + entries, in_bounds, 0)
        part = tl.load(queries[:, None] + entries, valid[:, None] & in_bounds, 0)
        offset += tl.sum(part.to(tl.float32) * mean, 1)
        # With several iterations Triton pipelines the loads itself, and pinning would prevent that.
        terms = split_bfloat16(synthesis, KEYS.dim <= ENTRIES)
        # On Hopper, a tile that is multiplied as loaded would be overwritten by the next
        # iteration's load while the product still reads it. Converting it makes Triton copy it.
        if KEYS.dim <= ENTRIES:
            part = pin_in_registers(part)
        elif part.dtype.is_bf16():
            part = to_bfloat16(part.to(tl.float32), False)
        result = precise_dot(terms, split_bfloat16(part.T), result)
    target = mapped.vectors + index[None, :] * KEYS.width + columns[:, None]
    tl.store(target, result * scale, valid[None, :] & (columns < KEYS.width)[:, None])
    tl.store(mapped.offsets + index, offset * scale, valid & (run == 0))
