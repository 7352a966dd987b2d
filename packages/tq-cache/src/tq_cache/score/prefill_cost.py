"""Whether a chunk's attention is cheaper on the codes, or on a prefill engine after `read`.

An engine multiplies faster, but must first have the history decoded, a slab at a time. The rates
are estimates for an H100, in operations a microsecond, and only their ratios matter.
`nox -s kernel-budget` holds those of our own kernels to their machine code.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tq_cache.score.prefill import SLAB_TOKENS

ENGINE_RATE = 600e6
"""About what FlashAttention-3 reports for long sequences (Shah et al., 2024)."""
CHUNK_RATE = 200e6
"""Our kernel on the chunk's own tokens."""
CODES_RATE = 400e6
WIDE_CODES_RATE = 140e6
"""Above a head size of 256, fewer queries share each look-up of the codes."""
READ_RATE = 80e6
SLAB_MICROSECONDS = 80
"""The host's time to launch one slab's `read`, attention and merge."""

_BLOCK_ROWS = 64


class AttentionShape(NamedTuple):
    """Sizes come as a pair: that of the keys, and that of the values."""

    heads: int
    kv_heads: int
    stored: tuple[int, int]
    expanded: tuple[int, int] | None = None
    """For MLA, the sizes in which an engine gets each query head's own keys and values."""
    sliding_window: int | None = None

    def seen(self, tokens: float) -> float:
        return min(tokens, self.sliding_window or tokens)


def codes_microseconds(shape: AttentionShape, old: int, new: int) -> float:
    """A chunk of `new` tokens after `old` ones, with `tq_kernels.attend`."""
    rows = new * shape.heads // shape.kv_heads
    rows = shape.kv_heads * _BLOCK_ROWS * math.ceil(rows / _BLOCK_ROWS)
    rate = CODES_RATE if max(shape.stored) <= 256 else WIDE_CODES_RATE
    per_pair = 2 * sum(shape.stored)
    return rows * per_pair * (shape.seen(old) / rate + shape.seen(new / 2) / min(rate, CHUNK_RATE))


def read_microseconds(shape: AttentionShape, tokens: float) -> float:
    key_dim, value_dim = shape.stored
    entries = key_dim**2 if shape.expanded else key_dim**2 + value_dim**2
    return tokens * shape.kv_heads * 2 * entries / READ_RATE


def engine_microseconds(shape: AttentionShape, old: int, new: int) -> float:
    """The same chunk with `Prefill.attend`."""
    history = shape.seen(old)
    sizes = sum(shape.expanded or shape.stored)
    operations = 2 * sizes * shape.heads * new * (history + shape.seen(new / 2))
    if shape.expanded:
        operations += 2 * sizes * shape.heads * shape.stored[1] * (history + new)
    # Chunks with no history share one call, unless a window gives each a call of its own.
    slabs = 1 if shape.sliding_window else math.ceil(old / SLAB_TOKENS)
    return operations / ENGINE_RATE + read_microseconds(shape, history) + slabs * SLAB_MICROSECONDS


def first_for_engine(shape: AttentionShape, old: Sequence[int], new: Sequence[int]) -> int:
    """The cheapest place to cut a batch, with the codes before it and the engine from it on."""
    best, most_saved, saved = len(new), 0.0, 0.0
    for i in reversed(range(len(new))):
        saved += codes_microseconds(shape, old[i], new[i])
        saved -= engine_microseconds(shape, old[i], new[i])
        if saved > most_saved:
            best, most_saved = i, saved
    return best
