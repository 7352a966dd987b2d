"""Plans how layers share a pool of equal blocks, such as vLLM's. It needs no engine.

Layers that keep the same tokens are of one *kind*. A kind is split into *groups*. A block belongs
to one group at a time, and holds some tokens of each layer in it. So a block is as large as the
widest group, and whatever the others leave of it is lost.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tq_kernels import PAGE_TOKENS

RECENT_BLOCK_TOKENS = (64, 32, 16, 8)
"""A block of exact tokens has one of these sizes. Smaller ones would make block tables too wide."""

OFFLOAD_BLOCK_TOKENS = 256
"""With offloading, every block has room for the sinks. At this size they add a few percent."""

_GROUP_COST = 0.01
"""Each group has a block table to update in every step, which is worth this share of memory."""

_STATE_SLACK = 0.03


class LayerKind(NamedTuple):
    layer_bytes: Sequence[int]
    """Each layer takes this many bytes of a block."""
    blocks: int
    """One request holds at most this many blocks in each group."""


class PoolPlan(NamedTuple):
    block_bytes: int
    groups: tuple[int, ...]
    """This counts each kind's groups. Of `n` groups, group `i` has the layers `[i::n]`."""
    request_bytes: int

    @property
    def cost(self) -> float:
        return self.request_bytes * (1 + _GROUP_COST * sum(self.groups))


def plan_pool(kinds: Sequence[LayerKind]) -> PoolPlan:
    """Returns the cheapest division of each kind's layers into groups."""
    widths = [
        [max(sum(sizes[i::n]) for i in range(n)) for n in range(1, len(sizes) + 1)]
        for sizes, _ in kinds
    ]

    def within(limit: int) -> PoolPlan:
        groups = [next(n for n, width in enumerate(own, 1) if width <= limit) for own in widths]
        blocks = sum(n * kind.blocks for n, kind in zip(groups, kinds, strict=True))
        return PoolPlan(limit, tuple(groups), blocks * limit)

    least = max(own[-1] for own in widths)
    limits = sorted({width for own in widths for width in own if width >= least})
    return min(map(within, limits), key=lambda pool: pool.cost)


def block_tokens(token_bytes: int, state_bytes: int) -> int:
    """Returns the tokens of a block, whose pages must fill as many bytes as a recurrent state."""
    pages = math.ceil((1 - _STATE_SLACK) * state_bytes / (PAGE_TOKENS * token_bytes))
    return PAGE_TOKENS * max(1, pages)


def recent_blocks(reach: int, size: int, steps: int, step_tokens: int, max_tokens: int) -> int:
    """Bounds the blocks of `size` that keep the last `reach` tokens before and after each step.

    Up to `steps` are in flight, with `step_tokens` in all, and a request ends at `max_tokens`.
    """
    tails = (steps + 1) * (math.ceil(reach / size) + 1)
    unbroken = math.ceil((reach + step_tokens) / size) + 1
    return min(tails, unbroken, math.ceil(max_tokens / size))


def sink_blocks(sinks: int, size: int) -> tuple[int, int]:
    """Returns how many leading blocks of `size` hold sinks, and the slots in each.

    Neither is zero.
    """
    return max(1, math.ceil(sinks / size)), max(1, min(sinks, size))
