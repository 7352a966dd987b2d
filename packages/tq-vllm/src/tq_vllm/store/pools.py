"""Turns the memory that vLLM binds to a layer and its companions into the kernels' pools.

vLLM gives a layer one kind of memory, and a compressed layer needs three: pages, recent tokens and
sinks. The other two therefore belong to companion layers, which are no part of the model.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tq_cache.store.block_pool import sink_blocks
from tq_cache.store.codecs import LayerCodecs
from tq_kernels import PAGE_TOKENS, LayerCache


class PoolNames(NamedTuple):
    """The names of the layers that own each pool, as vLLM's forward context lists them."""

    pages: str
    recent: str
    sinks: str


COMPANION_SUFFIXES = PoolNames(".tq_pages", ".tq_recent", ".tq_sinks")


class PageGrid(NamedTuple):
    """A block holds `pages` pages for each head. Page tables address them in `unit` bytes."""

    pages: int
    page_stride: int
    block_stride: int
    unit: int

    @classmethod
    def of(cls, pool: torch.Tensor) -> "PageGrid":
        """`pool` is vLLM's view of a layer: uint8 `[blocks, ..., block_tokens, token_bytes]`."""
        pages, block_stride = pool.shape[-2] // PAGE_TOKENS, pool.stride(0)
        page_stride = math.prod(pool.shape[1:]) // pages
        unit = math.gcd(page_stride, block_stride) if pages > 1 else block_stride
        return cls(pages, page_stride, block_stride, unit)

    def view(self, pool: torch.Tensor, heads: int) -> torch.Tensor:
        """Returns `[addresses, heads, page_bytes]`. Rows overlap; tables name only real pages."""
        last = (len(pool) - 1) * self.block_stride + (self.pages - 1) * self.page_stride
        page_bytes = self.page_stride // heads
        return pool.as_strided(
            (last // self.unit + 1, heads, page_bytes), (self.unit, page_bytes, 1)
        )


def view_pools(
    layers: Mapping[str, Any], names: PoolNames, codecs: LayerCodecs, num_sinks: int
) -> LayerCache:
    """The result shares the pools' memory, but holds no reference to vLLM's own tensors."""
    pages, recent, sinks = (layers[name].kv_cache.detach() for name in names)
    _, slots = sink_blocks(num_sinks, sinks.shape[2])
    sinks = sinks.flatten(2)[..., : slots * codecs.token_dim].unflatten(2, (slots, -1))
    pages = PageGrid.of(pages).view(pages, heads=recent.shape[1])
    return codecs.over(pages, recent, sinks, num_sinks)
