"""Pages, sinks and recent tokens for a batch of sequences, where no engine manages memory."""

import itertools
import sys
from collections.abc import Mapping, Sequence

import torch

import tq_kernels
from tq_cache.layer import LayerShape
from tq_cache.presets import Preset
from tq_cache.store.codecs import LayerCodecs
from tq_cache.store.sequence_pools import (
    Extents,
    check_extents,
    copy_tokens,
    make_batch,
    new_layer,
    pages_for,
    pools_of,
    resized,
    selected,
)
from tq_core.precision import without_autocast
from tq_kernels import PAGE_TOKENS, Batch, ForwardPass, LayerCache, Scoring

ROLLBACK_TOKENS = 8
"""The ring buffer exceeds the window by this many tokens. After a longer crop, part of the window
is read from the pages until new tokens have filled it again."""

_MAX_RECORDED_TOKENS = 256
"""While the past is kept for a crop, the ring buffer grows to roll back up to this many."""

_SPARE_SHARE = 32
"""Pages grow by at least one part in this many, so copying them takes linear time overall."""

_MOST_SCALE_BYTES = 16
"""In no preset do the scales of one token in one KV head take more bytes than this."""


def _window_pages(sliding_window: int) -> int:
    """Allows one page more than the tokens fill, since a window seldom starts with a page."""
    return pages_for(sliding_window + ROLLBACK_TOKENS) + 1


def saves_memory(shape: LayerShape, preset: Preset) -> bool:
    """Returns whether a full sliding window is surely smaller compressed than in 16 bits."""
    sliding_window, token_dim = shape.sliding_window, shape.token_dim
    assert sliding_window is not None
    coded = _window_pages(sliding_window) * PAGE_TOKENS * (token_dim // 2 + _MOST_SCALE_BYTES)
    exact = preset.window + ROLLBACK_TOKENS + max(1, preset.sinks)
    return coded < (sliding_window - 1 - exact) * 2 * token_dim


class SequenceStore:
    """A step is `begin`, then `attend` for each layer, then `commit`.

    An abandoned step leaves every sequence as long as it was. With a `sliding_window` the pages
    stop growing once they cover it, and wrap around.
    """

    def __init__(
        self, codecs: Mapping[int, LayerCodecs], preset: Preset, sliding_window: int | None = None
    ) -> None:
        self._codecs, self._preset, self._sliding_window = codecs, preset, sliding_window
        self._most_pages = _window_pages(sliding_window) if sliding_window else sys.maxsize
        self.layers: dict[int, LayerCache] = {}
        self._batches: dict[tuple[torch.device, tuple[int, ...]], Batch] = {}
        self._pages = self._recorded = 0
        self._kernels = ForwardPass()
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
        """Counts pages with their spare room, and exact tokens, but not the shared codecs."""
        return sum(
            pool.nbytes for layer in self.layers.values() for pool in pools_of(layer).values()
        )

    @property
    def _ring_tokens(self) -> int:
        rollback = ROLLBACK_TOKENS
        if self._recorded > rollback:
            rollback = min(pages_for(self._recorded) * PAGE_TOKENS, _MAX_RECORDED_TOKENS)
        return min(self._preset.window + rollback, self._pages * PAGE_TOKENS)

    def begin(self, counts: Sequence[int], keep_past: bool = False) -> None:
        """Starts a step that adds `counts[s]` tokens to sequence `s`.

        With `keep_past`, tokens that leave a sliding or exact window stay until the next `crop`.
        """
        if not any(self.lengths):
            self.lengths = [0] * len(counts)
            self._ring_starts, self._page_starts = self.lengths.copy(), self.lengths.copy()
            self.layers, self._pages = {}, 0
        if len(counts) != len(self.lengths):
            raise ValueError(
                f"the cache holds {len(self.lengths)} sequences, but the input has {len(counts)}. "
                "Use a new cache, or batch_repeat_interleave this one."
            )
        if not self.can_crop([0] * len(counts)):
            raise ValueError("an interrupted step overwrote a sliding window; reset the cache")
        self._counts, self._batches, self._exact_starts = list(counts), {}, []
        self._kernels = ForwardPass()
        self._ends = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        longest = max(end - first for end, first in zip(self._ends, self._page_starts, strict=True))
        if (needed := max(1, pages_for(longest))) > self._pages:
            self._pages = max(needed, self._pages + self._pages // _SPARE_SHARE)
        if keep_past:
            self._recorded += max(counts)
        else:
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
        """Attends, and with `write` stores the tokens.

        Tensors are `[tokens, heads, dim]`, one sequence after another.

        Where several layers read one cache, only the last may write.
        """
        cache, batch = self._with_room(layer, key), self._batch(key.device, self._counts)
        scoring = Scoring(scale, self._sliding_window, soft_cap, sink_logits)
        if write and batch.max_query_len <= ROLLBACK_TOKENS:
            self._page_starts = self._next_page_starts
            return self._kernels.attend(query, key, value, cache, batch, scoring, store=True)
        # A longer chunk overwrites the part of the ring that its own queries read.
        output = self._kernels.attend(query, key, value, cache, batch, scoring)
        if write:
            self.write(layer, key, value)
        return output

    @without_autocast()
    def attend_sequence(
        self,
        layer: int,
        sequence: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scoring: Scoring,
    ) -> torch.Tensor:
        """Attends for one sequence's new tokens, with its own `scoring`, and stores nothing."""
        counts = [count if s == sequence else 0 for s, count in enumerate(self._counts)]
        cache, batch = self._with_room(layer, key), self._batch(key.device, counts)
        return tq_kernels.attend(query, key, value, cache, batch, scoring)

    def read(
        self, layer: int, sequence: int, low: int, high: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns keys and values as this step's `attend` sees them. It must precede `write`."""
        cache = self.layers[layer]
        batch = self._batch(cache.pages.device, self._counts)
        return tq_kernels.read(cache, batch, sequence, low, high)

    def write(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
        """Stores the step's tokens.

        Of a chunk that would wrap around the pages, only the end is kept.
        """
        cache = self._with_room(layer, key)
        self._page_starts = self._next_page_starts
        spans = zip(self._counts, self._ends, self._page_starts, strict=True)
        kept = [min(count, end - first) for count, end, first in spans]
        if kept != self._counts:
            tails = list(zip(itertools.accumulate(self._counts), kept, strict=True))
            key, value = (torch.cat([x[end - n : end] for end, n in tails]) for x in (key, value))
        self._kernels.store(key, value, cache, self._batch(key.device, kept))

    def commit(self) -> None:
        self._kernels.encode()
        self._kernels = ForwardPass()
        self.lengths, self._counts, self._batches = self._ends, [], {}
        self._trim_ring()

    def has_exact_tail(self, tokens: int) -> bool:
        """Returns whether the last `tokens` of every sequence are exact."""
        pairs = zip(self._ring_starts, self.lengths, strict=True)
        return all(
            first <= max(length - tokens, min(length, self._preset.sinks))
            for first, length in pairs
        )

    def can_crop(self, counts: Sequence[int]) -> bool:
        """Returns whether the pages hold all that the next query would see after such a `crop`."""
        return not self._sliding_window or all(
            length == count or first <= max(0, length - count - self._sliding_window + 1)
            for first, length, count in zip(self._page_starts, self.lengths, counts, strict=True)
        )

    def crop(self, counts: Sequence[int]) -> None:
        """Forgets the last `counts[s]` tokens of sequence `s`. Ask `can_crop` first."""
        self.lengths = [length - count for length, count in zip(self.lengths, counts, strict=True)]
        self._ring_starts = list(map(min, self._ring_starts, self.lengths))
        self._page_starts = list(map(min, self._page_starts, self.lengths))
        self._shrink()

    def select(self, sequences: Sequence[int]) -> None:
        """Keeps the given sequences, in that order; one may be named more than once."""
        for number, layer in self.layers.items():
            self.layers[number] = selected(layer, sequences)
        self.lengths, self._ring_starts, self._page_starts = (
            [each[s] for s in sequences]
            for each in (self.lengths, self._ring_starts, self._page_starts)
        )

    def recode(self, codecs: Mapping[int, LayerCodecs]) -> None:
        """Changes to other codecs, between steps. Tokens in pages are decoded and encoded again."""
        for number, layer in self.layers.items():
            old, new = (
                self._with_room(number, layer.recent),
                self._new_layer(codecs[number], layer.recent),
            )
            copy_tokens(old, new, self.extents())
            self.layers[number] = new
        self._codecs = codecs

    def extents(self) -> Extents:
        return Extents(
            lengths=self.lengths, ring_starts=self._ring_starts, page_starts=self._page_starts
        )

    def restore(self, extents: Extents, pools: Mapping[int, Sequence[torch.Tensor]]) -> None:
        """Adopts another store's `extents`, and each layer's pages, recent tokens and sinks."""
        self.lengths, self._ring_starts = extents["lengths"], extents["ring_starts"]
        self._page_starts = extents["page_starts"]
        for number, (pages, recent, sinks) in pools.items():
            self.layers[number] = self._codecs[number].over(
                pages, recent, sinks, self._preset.sinks
            )
            check_extents(self.layers[number], extents)
            self._pages = max(self._pages, len(pages) // len(self.lengths))
        self._trim_ring()

    def _page_starts_at(self, lengths: list[int]) -> list[int]:
        return [
            max(first, (pages_for(length) - self._pages) * PAGE_TOKENS)
            for first, length in zip(self._page_starts, lengths, strict=True)
        ]

    def _shrink(self) -> None:
        """Gives up what was kept only for a crop."""
        if self._pages > self._most_pages or self._recorded:
            self._pages, self._recorded = min(self._pages, self._most_pages), 0
            self._page_starts = self._page_starts_at(self.lengths)
            self._trim_ring()
            for number, layer in list(self.layers.items()):
                self._with_room(number, layer.recent)

    def _trim_ring(self) -> None:
        for s, length in enumerate(self.lengths):
            self._ring_starts[s] = max(self._ring_starts[s], length - self._ring_tokens)

    def _with_room(self, number: int, like: torch.Tensor) -> LayerCache:
        if layer := self.layers.get(number):
            layer = resized(layer, self.lengths, self._pages, self._ring_tokens)
        else:
            layer = self._new_layer(self._codecs[number], like)
        self.layers[number] = layer
        return layer

    def _new_layer(self, codecs: LayerCodecs, like: torch.Tensor) -> LayerCache:
        sizes = len(self.lengths), self._pages, self._ring_tokens, self._preset.sinks
        return new_layer(codecs, like, *sizes)

    def _batch(self, device: torch.device, counts: list[int]) -> Batch:
        """Returns the step, as if only each sequence's last `counts[s]` tokens were new."""
        if (name := (device, tuple(counts))) not in self._batches:
            lengths = counts, self._ends, self._exact_starts
            self._batches[name] = make_batch(*lengths, self._pages, device)
        return self._batches[name]
