"""Pages, sinks and recent tokens for a batch of sequences, where no engine manages memory."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

import tq_kernels
from tq_cache.codecs import LayerCodecs
from tq_cache.presets import Preset
from tq_core.precision import without_autocast
from tq_kernels import PAGE_TOKENS, Batch, LayerCache, Scoring

ROLLBACK_TOKENS = 8
"""The ring buffer exceeds the window by this many tokens. After a longer crop, part of the window
is read from the pages until new tokens have filled it again."""

_SPARE_SHARE = 32
"""Pages grow by at least one part in this many, so copying them takes linear time overall."""

_MOST_SCALE_BYTES = 16
"""Of one token in one KV head, in any preset."""


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _window_pages(sliding_window: int) -> int:
    """One more than the tokens fill, since a window seldom starts where a page does."""
    return _pages_for(sliding_window + ROLLBACK_TOKENS) + 1


def saves_memory(sliding_window: int, token_dim: int, preset: Preset) -> bool:
    """Whether a full store is surely smaller than the window's earlier tokens in 16 bits."""
    coded = _window_pages(sliding_window) * PAGE_TOKENS * (token_dim // 2 + _MOST_SCALE_BYTES)
    exact = preset.window + ROLLBACK_TOKENS + max(1, preset.sinks)
    return coded < (sliding_window - 1 - exact) * 2 * token_dim


class Store:
    """A step is `begin`, then `attend` for each layer, then `commit`.

    An abandoned step leaves every sequence as long as it was. Page `p` of sequence `s` is block
    `p * sequences + s`, so that growing appends. With a `sliding_window` the pages stop growing
    once they cover it, and wrap around.
    """

    def __init__(
        self, codecs: Mapping[int, LayerCodecs], preset: Preset, sliding_window: int | None = None
    ) -> None:
        self._codecs, self._preset, self._sliding_window = codecs, preset, sliding_window
        self._most_pages = _window_pages(sliding_window) if sliding_window else sys.maxsize
        self._layers: dict[int, LayerCache] = {}
        self._batches: dict[tuple[torch.device, bool], Batch] = {}
        self._pages = 0
        self._counts: list[int] = []
        self._ends: list[int] = []
        self._exact_starts: list[int] = []
        # By sequence, the first position that the ring buffer still holds, and that the pages do.
        self._ring_starts: list[int] = []
        self._page_starts: list[int] = []
        self._next_page_starts: list[int] = []
        self.lengths: list[int] = []

    @property
    def nbytes(self) -> int:
        """Pages with their spare room, and exact tokens. The codecs are shared and not counted."""
        return sum(
            pool.nbytes for layer in self._layers.values() for pool in _pools(layer).values()
        )

    @property
    def _ring_tokens(self) -> int:
        pages = min(self._pages, self._most_pages)
        return min(self._preset.window + ROLLBACK_TOKENS, pages * PAGE_TOKENS)

    def begin(self, counts: Sequence[int], keep_past: bool = False) -> None:
        """Start a step that adds `counts[s]` tokens to sequence `s`.

        With `keep_past`, tokens that leave a sliding window stay until the next `crop`.
        """
        if not any(self.lengths):
            self.lengths = [0] * len(counts)
            self._ring_starts, self._page_starts = self.lengths.copy(), self.lengths.copy()
            self._layers, self._pages = {}, 0
        if len(counts) != len(self.lengths):
            raise ValueError(
                f"the cache holds {len(self.lengths)} sequences, but the input has {len(counts)}. "
                "Use a new cache, or batch_repeat_interleave this one."
            )
        if not self.can_crop([0] * len(counts)):
            raise ValueError("an interrupted step overwrote a sliding window; reset the cache")
        self._counts, self._batches, self._exact_starts = list(counts), {}, []
        self._ends = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        longest = max(end - first for end, first in zip(self._ends, self._page_starts, strict=True))
        if (needed := max(1, _pages_for(longest))) > self._pages:
            self._pages = max(needed, self._pages + self._pages // _SPARE_SHARE)
        if not keep_past:
            self._shrink()
        self._next_page_starts = self._page_starts_at(self._ends)
        for s, (start, end) in enumerate(zip(self.lengths, self._ends, strict=True)):
            self._exact_starts.append(max(start - self._preset.window + 1, self._ring_starts[s]))
            self._ring_starts[s] = max(self._ring_starts[s], min(start, end - self._ring_tokens))

    @without_autocast()
    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        soft_cap: float | None = None,
        sink_logits: torch.Tensor | None = None,
        write: bool = True,
    ) -> torch.Tensor:
        """Attend and `write`. Tensors are `[tokens, heads, dim]`, one sequence after another.

        Where several layers read one cache, only the last may write.
        """
        cache, batch = self._with_room(layer, key), self._batch(key.device, self._counts)
        scoring = Scoring(scale, self._sliding_window, soft_cap, sink_logits)
        if write and batch.max_query_len <= ROLLBACK_TOKENS:
            self._page_starts = self._next_page_starts
            return tq_kernels.step(query, key, value, cache, batch, scoring)
        # A longer chunk overwrites the part of the ring that its own queries read.
        output = tq_kernels.attend(query, key, value, cache, batch, scoring)
        if write:
            self.write(layer, key, value)
        return output

    def write(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
        """Store the step's tokens. Of a chunk that would wrap around the pages, only its end."""
        cache = self._with_room(layer, key)
        self._page_starts = self._next_page_starts
        spans = zip(self._counts, self._ends, self._page_starts, strict=True)
        kept = [min(count, end - first) for count, end, first in spans]
        if kept != self._counts:
            tails = list(zip(itertools.accumulate(self._counts), kept, strict=True))
            key, value = (torch.cat([x[end - n : end] for end, n in tails]) for x in (key, value))
        tq_kernels.store(key, value, cache, self._batch(key.device, kept))

    def commit(self) -> None:
        self.lengths, self._counts, self._batches = self._ends, [], {}
        for s, length in enumerate(self.lengths):
            self._ring_starts[s] = max(self._ring_starts[s], length - self._ring_tokens)

    def can_crop(self, counts: Sequence[int]) -> bool:
        """Whether the pages hold all that the next query would see after such a `crop`."""
        return not self._sliding_window or all(
            length == count or first <= max(0, length - count - self._sliding_window + 1)
            for first, length, count in zip(self._page_starts, self.lengths, counts, strict=True)
        )

    def crop(self, counts: Sequence[int]) -> None:
        """Forget the last `counts[s]` tokens of sequence `s`. Ask `can_crop` first."""
        self.lengths = [length - count for length, count in zip(self.lengths, counts, strict=True)]
        self._ring_starts = list(map(min, self._ring_starts, self.lengths))
        self._page_starts = list(map(min, self._page_starts, self.lengths))
        self._shrink()

    def select(self, sequences: Sequence[int]) -> None:
        """Keep the given sequences, in that order; one may be named more than once."""
        size = len(self.lengths)
        for number, layer in self._layers.items():
            index = torch.tensor(sequences, dtype=torch.long, device=layer.pages.device)
            pools: dict[str, Any] = {
                name: pool.unflatten(0, (-1, size)).index_select(1, index).flatten(0, 1)
                for name, pool in _pools(layer).items()
            }
            self._layers[number] = replace(layer, **pools)
        self.lengths, self._ring_starts, self._page_starts = (
            [each[s] for s in sequences]
            for each in (self.lengths, self._ring_starts, self._page_starts)
        )

    def _page_starts_at(self, lengths: list[int]) -> list[int]:
        return [
            max(first, (_pages_for(length) - self._pages) * PAGE_TOKENS)
            for first, length in zip(self._page_starts, lengths, strict=True)
        ]

    def _shrink(self) -> None:
        if self._pages > self._most_pages:
            self._pages = self._most_pages
            self._page_starts = self._page_starts_at(self.lengths)
            for number, layer in list(self._layers.items()):
                self._with_room(number, layer.recent)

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
            self._move_pages(*(pool.unflatten(0, (-1, size)) for pool in (layer.pages, pages)))
            # A ring grows only while it is as long as the pages, so it has not wrapped around yet.
            recent[:, :, : layer.recent.shape[2]] = layer.recent
            layer = replace(layer, pages=pages, recent=recent)
        else:
            sinks = like.new_empty(size, heads, max(1, self._preset.sinks), dim)
            layer = codecs.to(like.device).over(pages, recent, sinks, self._preset.sinks)
        self._layers[number] = layer
        return layer

    def _move_pages(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """Each sequence's newest pages, between pools of `[pages, sequences, ...]`."""
        count = min(len(old), len(new))
        if not any(self._page_starts):
            new[:count] = old[:count]
            return
        for s, length in enumerate(self.lengths):
            columns = torch.arange(-count, 0, device=old.device) + _pages_for(length)
            new[columns % len(new), s] = old[columns % len(old), s]

    def _batch(self, device: torch.device, counts: list[int]) -> Batch:
        """The step, as if only each sequence's last `counts[s]` tokens were new."""
        name = device, counts == self._counts
        if name not in self._batches:
            size, columns = len(self.lengths), max(1, _pages_for(max(self._ends)))
            lists = [0, *itertools.accumulate(counts)], self._ends, self._exact_starts
            starts, lengths, exact = (
                torch.tensor(x, dtype=torch.int32, device=device) for x in lists
            )
            blocks = torch.arange(columns * size, dtype=torch.int32, device=device)
            if columns > self._pages:
                blocks %= self._pages * size
            own = blocks[:size, None]
            page_table = blocks.view(-1, size).T.contiguous()
            self._batches[name] = Batch(starts, lengths, exact, page_table, own, own, max(counts))
        return self._batches[name]


def _pools(layer: LayerCache) -> dict[str, torch.Tensor]:
    return {"pages": layer.pages, "recent": layer.recent, "sinks": layer.sinks}
