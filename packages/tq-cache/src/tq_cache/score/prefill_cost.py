"""Decides if a chunk's attention is cheaper on the codes, or on a prefill engine after `read`.

An engine multiplies faster, but must first have the history decoded, a slab at a time. The rates
are estimates for an H100, in operations a microsecond, and only their ratios matter.
`nox -s kernel-budget` holds those of our own kernels to their machine code.
"""

import math
from collections.abc import Sequence

from tq_cache.layer import LayerShape
from tq_cache.score.prefill import SLAB_TOKENS

ENGINE_RATE = 600e6
"""FlashAttention-3 reports about this rate for long sequences (Shah et al., 2024)."""
CHUNK_RATE = 200e6
"""Our kernel reaches this rate on the chunk's own tokens."""
CODES_RATE = 400e6
WIDE_CODES_RATE = 140e6
"""Above a head size of 256, fewer queries share each look-up of the codes."""
READ_RATE = 80e6
SLAB_MICROSECONDS = 80
"""The host takes this long to launch one slab's `read`, attention and merge."""

_BLOCK_ROWS = 64


def _visible_tokens(shape: LayerShape, tokens: float) -> float:
    return min(tokens, shape.sliding_window or tokens)


def codes_microseconds(shape: LayerShape, old: int, new: int) -> float:
    """Estimates `tq_kernels.attend` for a chunk of `new` tokens after `old` ones."""
    rows_per_head = new * shape.num_heads // shape.num_kv_heads
    rows = shape.num_kv_heads * _BLOCK_ROWS * math.ceil(rows_per_head / _BLOCK_ROWS)
    rate = CODES_RATE if max(shape.key_dim, shape.value_dim) <= 256 else WIDE_CODES_RATE
    operations_per_token = rows * 2 * (shape.key_dim + shape.value_dim)
    history, own = _visible_tokens(shape, old), _visible_tokens(shape, new / 2)
    return operations_per_token * (history / rate + own / min(rate, CHUNK_RATE))


def read_microseconds(shape: LayerShape, tokens: float) -> float:
    """Estimates `tq_kernels.read`, which multiplies each stored vector by a square matrix."""
    entries = shape.key_dim**2 if shape.is_mla else shape.key_dim**2 + shape.value_dim**2
    return tokens * shape.num_kv_heads * 2 * entries / READ_RATE


def engine_microseconds(shape: LayerShape, old: int, new: int) -> float:
    """Estimates `Prefill.attend` for a chunk of `new` tokens after `old` ones."""
    history, own = _visible_tokens(shape, old), _visible_tokens(shape, new / 2)
    dims = sum(shape.expanded_dims or (shape.key_dim, shape.value_dim))
    operations = 2 * dims * shape.num_heads * new * (history + own)
    if shape.is_mla:
        operations += 2 * dims * shape.num_heads * shape.value_dim * (history + new)
    # Chunks with no history share one call, unless a window gives each a call of its own.
    slabs = 1 if shape.sliding_window else math.ceil(old / SLAB_TOKENS)
    return operations / ENGINE_RATE + read_microseconds(shape, history) + slabs * SLAB_MICROSECONDS


def first_for_engine(shape: LayerShape, old: Sequence[int], new: Sequence[int]) -> int:
    """Returns the cheapest cut of a batch: requests before it use the codes, others the engine."""
    best, most_saved, saved = len(new), 0.0, 0.0
    for i in reversed(range(len(new))):
        saved += codes_microseconds(shape, old[i], new[i])
        saved -= engine_microseconds(shape, old[i], new[i])
        if saved > most_saved:
            best, most_saved = i, saved
    return best
