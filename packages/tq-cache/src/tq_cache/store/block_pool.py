"""How layers share a pool of equal blocks, as vLLM's are. Only arithmetic, so it needs no engine.

Layers that keep the same tokens are of one *kind*. A kind is dealt into *groups*. A block belongs
to one group at a time, and holds some tokens of each layer in it. So a block is as large as the
widest group, and whatever the others leave of it is lost.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tq_kernels import PAGE_TOKENS

RECENT_BLOCK_TOKENS = (64, 32, 16, 8)
"""The choices for a block of exact tokens. Smaller ones would make block tables too wide."""

OFFLOAD_BLOCK_TOKENS = 256
"""With offloading, every block has room for the sinks. At this size they add a few percent."""

_GROUP_COST = 0.01
"""Each group has a block table to update in every step, which is worth this share of memory."""

_STATE_SLACK = 0.03


class Kind(NamedTuple):
    layer_bytes: Sequence[int]
    """What each layer takes of a block."""
    blocks: int
    """The most blocks that one request holds in each group."""


class Pool(NamedTuple):
    block_bytes: int
    groups: tuple[int, ...]
    """For each kind, a count `n`. Group `i` has its layers `[i::n]`."""
    request_bytes: int

    @property
    def cost(self) -> float:
        return self.request_bytes * (1 + _GROUP_COST * sum(self.groups))


def plan_pool(kinds: Sequence[Kind]) -> Pool:
    """The cheapest way to deal `kinds` into groups."""
    widths = [
        [max(sum(sizes[i::n]) for i in range(n)) for n in range(1, len(sizes) + 1)]
        for sizes, _ in kinds
    ]

    def within(limit: int) -> Pool:
        groups = [next(n for n, width in enumerate(own, 1) if width <= limit) for own in widths]
        blocks = sum(n * kind.blocks for n, kind in zip(groups, kinds, strict=True))
        return Pool(limit, tuple(groups), blocks * limit)

    least = max(own[-1] for own in widths)
    limits = sorted({width for own in widths for width in own if width >= least})
    return min(map(within, limits), key=lambda pool: pool.cost)


def block_tokens(token_bytes: int, state_bytes: int) -> int:
    """The tokens in a block of pages: enough to fill one that holds a layer's recurrent state."""
    pages = math.ceil((1 - _STATE_SLACK) * state_bytes / (PAGE_TOKENS * token_bytes))
    return PAGE_TOKENS * max(1, pages)


def recent_blocks(reach: int, size: int, steps: int, step_tokens: int, max_tokens: int) -> int:
    """The most blocks of `size` that keep the last `reach` tokens before and after each step.

    Up to `steps` are in flight, with `step_tokens` in all, and a request ends at `max_tokens`.
    """
    tails = (steps + 1) * (math.ceil(reach / size) + 1)
    unbroken = math.ceil((reach + step_tokens) / size) + 1
    return min(tails, unbroken, math.ceil(max_tokens / size))


def sink_blocks(sinks: int, size: int) -> tuple[int, int]:
    """How many leading blocks of `size` hold sinks, and the slots in each. Neither is zero."""
    return max(1, math.ceil(sinks / size)), max(1, min(sinks, size))
