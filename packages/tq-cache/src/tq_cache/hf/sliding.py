"""Sliding windows that contain padding.

transformers measures a window in columns, so padding in the middle of a row takes up part of it.
The store holds only real tokens and would reach further back. The rows where that makes a
difference are attended again here, each query from the position where transformers would start.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from tq_cache.score.dense import attend_exactly
from tq_cache.store.sequences import SequenceStore
from tq_kernels import Scoring

_QUERY_BLOCK = 512
"""Bounds the size of the masks and scores of a long chunk."""


class ShortenedRow(NamedTuple):
    """A sequence with `length` cached tokens, whose new ones are `tokens` of the ragged batch."""

    sequence: int
    length: int
    tokens: slice
    window_starts: torch.Tensor
    """For each new token, this holds the position of the oldest token that it sees."""


def shortened_rows(real: torch.Tensor, columns: int, sliding_window: int) -> list[ShortenedRow]:
    """Finds the rows whose window holds padding.

    `real` is bool `[batch, all columns]`, and its last `columns` are new.
    """
    totals, is_new = real.cumsum(1), real[:, -columns:]
    starts = pad(totals, (sliding_window, 0))[:, : real.shape[1]][:, -columns:]
    differs = is_new & (starts != (totals[:, -columns:] - sliding_window).clamp_min(0))
    counts, rows = is_new.sum(1).tolist(), []
    for sequence in differs.any(1).nonzero()[:, 0].tolist():
        first, count = sum(counts[:sequence]), counts[sequence]
        length, own_starts = int(totals[sequence, -1]) - count, starts[sequence, is_new[sequence]]
        rows.append(ShortenedRow(sequence, length, slice(first, first + count), own_starts))
    return rows


def attend_shortened(
    store: SequenceStore,
    layer: int,
    row: ShortenedRow,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scoring: Scoring,
) -> torch.Tensor:
    """Tensors are the row's own, `[tokens, heads, dim]`. Call this before the step is written."""
    oldest = min(int(row.window_starts[0]), row.length)
    if len(query) == 1:
        scoring = replace(scoring, sliding_window=row.length + 1 - oldest)
        return store.attend_sequence(layer, row.sequence, query, key, value, scoring)
    # The kernels take one window size, and here each query may need another.
    cached = store.read(layer, row.sequence, oldest, row.length)
    query = query.transpose(0, 1)[None]
    key, value = (
        torch.cat(x).transpose(0, 1)[None] for x in zip(cached, (key, value), strict=True)
    )
    starts, outputs = row.window_starts.to(query.device) - oldest, []
    for first in range(0, len(starts), _QUERY_BLOCK):
        block = slice(first, min(first + _QUERY_BLOCK, len(starts)))
        low, high = int(starts[first]), row.length - oldest + block.stop
        positions = torch.arange(low, high, device=query.device)
        own = positions[first - block.stop :]
        visible = (positions >= starts[block, None]) & (positions <= own[:, None])
        operands = query[:, :, block], key[:, :, low:high], value[:, :, low:high]
        outputs.append(attend_exactly(*operands, visible, scoring)[0])
    return torch.cat(outputs)
