"""Places a `SequenceStore`'s sequences in its pools, and resizes the pools.

Page `p` of sequence `s` is block `p * sequences + s`, so that growing appends. Once a sequence has
more pages than the pool has room for, `p` wraps around. Each sequence has one block of `sinks`, and
one of `recent`, which is a ring buffer.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypedDict

import torch

import tq_kernels
from tq_cache.store.codecs import LayerCodecs
from tq_kernels import PAGE_TOKENS, Batch, LayerCache

_COPIED_TOKENS = 4096
"""`copy_tokens` decodes this many at a time."""


class Extents(TypedDict):
    """Each sequence's length, and the first position that its ring buffer and its pages hold."""

    lengths: list[int]
    ring_starts: list[int]
    page_starts: list[int]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def pools_of(layer: LayerCache) -> dict[str, torch.Tensor]:
    return {"pages": layer.pages, "recent": layer.recent, "sinks": layer.sinks}


def new_layer(
    codecs: LayerCodecs, like: torch.Tensor, sequences: int, pages: int, ring: int, sinks: int
) -> LayerCache:
    """Returns empty pools with the dtype and device of `like`.

    The last three sizes are per sequence.
    """
    heads, dim = len(codecs.keys.mean), codecs.token_dim
    return codecs.to(like.device).over(
        _unused(like, pages * sequences, heads, codecs.layout.page_bytes, dtype=torch.uint8),
        _unused(like, sequences, heads, ring, dim),
        _unused(like, sequences, heads, max(1, sinks), dim),
        sinks,
    )


def resized(layer: LayerCache, lengths: Sequence[int], pages: int, ring: int) -> LayerCache:
    """Returns the layer with pools of other sizes. Each sequence keeps its newest tokens."""
    changed: dict[str, Any] = {}
    if layer.pages.shape[0] != pages * len(lengths):
        changed["pages"] = _unused(layer.pages, pages * len(lengths), *layer.pages.shape[1:])
        old, new = (x.unflatten(0, (-1, len(lengths))) for x in (layer.pages, changed["pages"]))
        _copy_newest(old, new, [pages_for(length) for length in lengths])
    sequences, heads, old_ring, dim = layer.recent.shape
    if old_ring != ring:
        changed["recent"] = _unused(layer.recent, sequences, heads, ring, dim)
        _copy_newest(layer.recent.movedim(2, 0), changed["recent"].movedim(2, 0), lengths)
    return replace(layer, **changed) if changed else layer


def selected(layer: LayerCache, sequences: Sequence[int]) -> LayerCache:
    """Returns a copy of the given sequences, in that order."""
    index = torch.tensor(sequences, dtype=torch.long, device=layer.pages.device)
    pools: dict[str, Any] = {
        name: pool.unflatten(0, (-1, len(layer.recent))).index_select(1, index).flatten(0, 1)
        for name, pool in pools_of(layer).items()
    }
    return replace(layer, **pools)


def check_extents(layer: LayerCache, extents: Extents) -> None:
    """The kernels trust lengths, so those from a file must be checked against the pools."""
    size = len(layer.recent)
    pages, spare = divmod(len(layer.pages), size or 1)
    spans = zip(extents["lengths"], extents["ring_starts"], extents["page_starts"], strict=True)
    if (
        not size == len(layer.sinks) == len(extents["lengths"]) > 0
        or spare
        or not pages
        or not all(
            0 <= ring <= end and 0 <= first <= end <= first + pages * PAGE_TOKENS
            for end, ring, first in spans
        )
    ):
        raise ValueError(f"the pools cannot hold sequences of {extents['lengths']} tokens")


def copy_tokens(source: LayerCache, target: LayerCache, extents: Extents) -> None:
    """Copies the tokens between layers with pools of the same sizes, whose codecs may differ."""
    lengths, device = extents["lengths"], source.pages.device
    size, pages = len(lengths), len(source.pages) // len(lengths)
    whole = make_batch([0] * size, lengths, extents["ring_starts"], pages, device)
    for s, length in enumerate(lengths):
        for low in range(extents["page_starts"][s], length, _COPIED_TOKENS):
            counts, ends = [0] * size, [0] * size
            ends[s] = min(low + _COPIED_TOKENS, length)
            counts[s] = ends[s] - low
            slab = tq_kernels.read(source, whole, s, low, ends[s])
            tq_kernels.store(*slab, target, make_batch(counts, ends, [0] * size, pages, device))


def make_batch(
    counts: Sequence[int],
    ends: Sequence[int],
    exact_starts: Sequence[int],
    pages: int,
    device: torch.device,
) -> Batch:
    """Sequence `s` has `ends[s]` tokens, the last `counts[s]` of them new, in `pages` pages."""
    size, columns = len(ends), max(1, pages_for(max(ends)))
    lists = [0, *itertools.accumulate(counts)], ends, exact_starts
    starts, lengths, exact = (torch.tensor(x, dtype=torch.int32, device=device) for x in lists)
    blocks = torch.arange(columns * size, dtype=torch.int32, device=device)
    if columns > pages:
        blocks %= pages * size
    own = blocks[:size, None]
    page_table = blocks.view(-1, size).T.contiguous()
    return Batch(starts, lengths, exact, page_table, own, own, max(counts))


def _unused(like: torch.Tensor, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Returns a pool full of NaN, so that a saved cache holds none of the process's old memory."""
    pool = like.new_empty(shape, dtype=dtype)
    pool.view(torch.uint8).fill_(255)
    return pool


def _copy_newest(old: torch.Tensor, new: torch.Tensor, ends: Sequence[int]) -> None:
    """Copies between ring buffers, `[slots, sequences, ...]`, that have taken `ends[s]` items."""
    count = min(len(old), len(new))
    if max(ends) <= count:
        new[:count] = old[:count]
        return
    items = torch.arange(-count, 0, device=old.device)[:, None] + old.new_tensor(
        ends, dtype=torch.long
    )
    sequences = torch.arange(len(ends), device=old.device)
    new[items % len(new), sequences] = old[items % len(old), sequences]
