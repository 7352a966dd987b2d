"""Pages, sinks and recent tokens for a batch of sequences, where no engine manages memory."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

import tq_kernels
from tq_cache.codecs import LayerCodecs
from tq_cache.presets import Preset
from tq_kernels import PAGE_TOKENS, Batch, LayerCache, Scoring

ROLLBACK_TOKENS = 8
"""The ring buffer exceeds the window by this many tokens. After a longer crop, part of the window
is read from the pages until new tokens have filled it again."""

_SPARE_SHARE = 32
"""Pages grow by at least one part in this many, so copying them takes linear time overall."""


class Store:
    """A step is `begin`, then `attend` for each layer, then `commit`.

    An abandoned step leaves every sequence as long as it was. Page `p` of sequence `s` is block
    `p * sequences + s`, so that growing appends.
    """

    def __init__(self, codecs: Mapping[int, LayerCodecs], preset: Preset) -> None:
        self._codecs, self._preset = codecs, preset
        self._layers: dict[int, LayerCache] = {}
        self._batches: dict[torch.device, Batch] = {}
        self._pages = 0
        self._counts: list[int] = []
        self._exact_starts: list[int] = []
        self._ring_starts: list[int] = []
        self.lengths: list[int] = []

    @property
    def nbytes(self) -> int:
        """Pages with their spare room, and exact tokens. The codecs are shared and not counted."""
        return sum(
            pool.nbytes for layer in self._layers.values() for pool in _pools(layer).values()
        )

    @property
    def _ring_tokens(self) -> int:
        return min(self._preset.window + ROLLBACK_TOKENS, self._pages * PAGE_TOKENS)

    def begin(self, counts: Sequence[int]) -> None:
        """Start a step that adds `counts[s]` tokens to sequence `s`."""
        if not any(self.lengths):
            self.lengths, self._ring_starts = [0] * len(counts), [0] * len(counts)
            self._layers, self._pages = {}, 0
        if len(counts) != len(self.lengths):
            raise ValueError(
                f"the cache holds {len(self.lengths)} sequences, but the input has {len(counts)}. "
                "Use a new cache, or batch_repeat_interleave this one."
            )
        ends = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        if (needed := max(1, -(-max(ends) // PAGE_TOKENS))) > self._pages:
            self._pages = max(needed, self._pages + self._pages // _SPARE_SHARE)
        self._counts, self._batches, self._exact_starts = list(counts), {}, []
        for s, (start, end) in enumerate(zip(self.lengths, ends, strict=True)):
            self._exact_starts.append(max(start - self._preset.window + 1, self._ring_starts[s]))
            self._ring_starts[s] = max(self._ring_starts[s], min(start, end - self._ring_tokens))

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Store and attend. Tensors are `[tokens, heads, dim]`, one sequence after another."""
        cache, batch = self._with_room(layer, key), self._batch(key.device)
        if batch.max_query_len <= ROLLBACK_TOKENS:
            return tq_kernels.step(query, key, value, cache, batch, Scoring(scale))
        # A longer chunk overwrites the part of the ring that its own queries read.
        output = tq_kernels.attend(query, key, value, cache, batch, Scoring(scale))
        tq_kernels.store(key, value, cache, batch)
        return output

    def commit(self) -> None:
        for s, count in enumerate(self._counts):
            self.lengths[s] += count
            self._ring_starts[s] = max(self._ring_starts[s], self.lengths[s] - self._ring_tokens)
        self._counts, self._batches = [], {}

    def crop(self, counts: Sequence[int]) -> None:
        """Forget the last `counts[s]` tokens of sequence `s`."""
        self.lengths = [length - count for length, count in zip(self.lengths, counts, strict=True)]
        self._ring_starts = list(map(min, self._ring_starts, self.lengths))

    def select(self, sequences: Sequence[int]) -> None:
        """Keep the given sequences, in that order; one may be named more than once."""
        size, lengths = len(self.lengths), [self.lengths[s] for s in sequences]
        for number, layer in self._layers.items():
            index = torch.tensor(sequences, dtype=torch.long, device=layer.pages.device)
            pools: dict[str, Any] = {
                name: pool.unflatten(0, (-1, size)).index_select(1, index).flatten(0, 1)
                for name, pool in _pools(layer).items()
            }
            self._layers[number] = replace(layer, **pools)
        self.lengths, self._ring_starts = lengths, [self._ring_starts[s] for s in sequences]

    def _with_room(self, number: int, like: torch.Tensor) -> LayerCache:
        size, layer = len(self.lengths), self._layers.get(number)
        if layer and len(layer.pages) == self._pages * size:
            return layer
        codecs = self._codecs[number]
        heads, dim = like.shape[1], codecs.token_dim
        pages = like.new_empty(
            self._pages * size, heads, codecs.layout.page_bytes, dtype=torch.uint8
        )
        recent = like.new_empty(size, heads, self._ring_tokens, dim)
        if layer:
            # A ring grows only while it is as long as the pages, so it has not wrapped around yet.
            pages[: len(layer.pages)] = layer.pages
            recent[:, :, : layer.recent.shape[2]] = layer.recent
            layer = replace(layer, pages=pages, recent=recent)
        else:
            sinks = like.new_empty(size, heads, max(1, self._preset.sinks), dim)
            layer = codecs.to(like.device).over(pages, recent, sinks, self._preset.sinks)
        self._layers[number] = layer
        return layer

    def _batch(self, device: torch.device) -> Batch:
        if device not in self._batches:
            size = len(self.lengths)
            ends = [
                length + count for length, count in zip(self.lengths, self._counts, strict=True)
            ]
            lists = [0, *itertools.accumulate(self._counts)], ends, self._exact_starts
            starts, lengths, exact = (
                torch.tensor(x, dtype=torch.int32, device=device) for x in lists
            )
            blocks = torch.arange(self._pages * size, dtype=torch.int32, device=device)
            own = blocks[:size, None]
            page_table = blocks.view(-1, size).T.contiguous()
            self._batches[device] = Batch(
                starts, lengths, exact, page_table, own, own, max(self._counts)
            )
        return self._batches[device]


def _pools(layer: LayerCache) -> dict[str, torch.Tensor]:
    return {"pages": layer.pages, "recent": layer.recent, "sinks": layer.sinks}
