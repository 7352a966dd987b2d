"""Generates seeded attention problems for examples, tests and `tq bench`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tq_core import Segment, ShapedCodec, Statistics, fit_codec
from tq_kernels.layout import PAGE_TOKENS, PageLayout
from tq_kernels.paged import Batch, LayerCache, Scoring

_EXACT_BLOCK_TOKENS = 16


@dataclass(frozen=True)
class Shape:
    """Describes one attention layer. `group` is the number of query heads per KV head."""

    layout: PageLayout
    num_kv_heads: int = 2
    group: int = 4
    dtype: torch.dtype = torch.float32
    window: int = 32
    num_sinks: int = 4

    @classmethod
    def uniform(cls, head_dim: int, bits: int = 4, **options: Any) -> "Shape":
        """Returns a shape whose keys and values are one segment each, of the same size."""
        segments = (Segment(head_dim, bits),)
        return cls(PageLayout(segments, segments), **options)

    @classmethod
    def latent(cls, heads: int, bits: int = 4, **options: Any) -> "Shape":
        """Returns the shape of DeepSeek's MLA: a latent of 512 entries and a RoPE key of 64."""
        latent, rope = Segment(512, bits), Segment(64, bits)
        return cls(PageLayout((latent, rope), (latent,), latent=True), 1, heads, **options)


class Problem:
    """Holds random sequences of `lengths` tokens, and an empty cache with room for them.

    Blocks are shuffled and strided, and every byte starts as part of a NaN, so that reading what
    was never written shows in the result. `queries`, `keys` and `values` hold a tensor a sequence.

    With `history`, that many tokens of each sequence are already there, as random codes, and the
    tensors hold only the later ones.
    """

    def __init__(
        self,
        shape: Shape,
        lengths: Sequence[int],
        device: str = "cpu",
        seed: int = 0,
        history: int = 0,
    ) -> None:
        self.shape, self.lengths, self.device, self.history = shape, list(lengths), device, history
        self._generator = torch.Generator().manual_seed(seed)
        layout = shape.layout
        key_segments = layout.keys[len(layout.values) :] if layout.latent else layout.keys
        keys, self.keys = self._codec_and_vectors(key_segments)
        values, self.values = self._codec_and_vectors(layout.values)
        if layout.latent:
            keys = ShapedCodec.join([values, keys])
            self.keys = [torch.cat(parts, -1) for parts in zip(self.values, self.keys, strict=True)]
        self.scoring = Scoring(keys.dim**-0.5)
        heads = shape.num_kv_heads * shape.group
        self.queries = [
            self._to_device(self._normal(n - history, heads, keys.dim)) for n in lengths
        ]
        token_dim = keys.dim if layout.latent else keys.dim + values.dim
        longest = max(lengths)
        pages, self._page_table = self._pool(-(-longest // PAGE_TOKENS), (shape.layout.page_bytes,))
        recent, self._recent_table = self._pool(
            min(shape.window, longest) // _EXACT_BLOCK_TOKENS + 1, (_EXACT_BLOCK_TOKENS, token_dim)
        )
        sinks, self._sink_table = self._pool(
            shape.num_sinks // _EXACT_BLOCK_TOKENS + 1, (_EXACT_BLOCK_TOKENS, token_dim)
        )
        self.cache = LayerCache(keys, values, pages, recent, sinks, shape.num_sinks, layout.latent)
        if history:
            scales = layout.key_placements[0].scale_offset
            pages.random_()[..., scales:].view(torch.bfloat16).fill_(0.04)
            recent.normal_()
            sinks.normal_()

    def last_step(
        self,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, LayerCache, Batch, Scoring]:
        """Returns the arguments of `attend` for all tokens that follow the history."""
        query, key, value, batch = self.step([self.history] * len(self.lengths), self.lengths)
        return query, key, value, self.cache, batch, self.scoring

    def step(
        self, starts: Sequence[int], ends: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, Batch]:
        """Returns the query, key, value and batch that advance each sequence from start to end."""
        spans = list(zip(starts, ends, strict=True))
        counts = [end - start for start, end in spans]
        query, key, value = (
            torch.cat(
                [
                    x[start - self.history : end - self.history]
                    for x, (start, end) in zip(tensors, spans, strict=True)
                ]
            )
            for tensors in (self.queries, self.keys, self.values)
        )
        batch = Batch(
            self._integers([0, *itertools.accumulate(counts)]),
            self._integers(ends),
            self._integers([max(0, start - self.shape.window + 1) for start in starts]),
            self._page_table,
            self._recent_table,
            self._sink_table,
            max(counts),
        )
        return query, key, value, batch

    def _normal(self, *size: int) -> torch.Tensor:
        return torch.randn(size, generator=self._generator)

    def _to_device(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(self.device, self.shape.dtype)

    def _integers(self, numbers: Sequence[int]) -> torch.Tensor:
        return torch.tensor(numbers, dtype=torch.int32, device=self.device)

    def _codec_and_vectors(
        self, segments: tuple[Segment, ...]
    ) -> tuple[ShapedCodec, list[torch.Tensor]]:
        """Returns a codec fitted to random statistics, and each sequence's vectors from them."""
        heads, dim = self.shape.num_kv_heads, sum(segment.width for segment in segments)
        mean, spread = self._normal(heads, dim) / 2, (self._normal(heads, dim) / 2).exp()
        readout = self._normal(heads, dim, 2 * dim)
        statistics = Statistics(mean, spread.square().diag_embed(), readout @ readout.mT)
        vectors = [
            self._to_device(self._normal(n - self.history, heads, dim) * spread + mean)
            for n in self.lengths
        ]
        return fit_codec(statistics, segments).to(self.device), vectors

    def _pool(self, columns: int, block: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns a strided pool full of NaNs, and its shuffled block table."""
        count = len(self.lengths) * columns
        size = (count, self.shape.num_kv_heads + 1, *block)
        if len(block) == 1:
            pool = torch.full(size, 0xFF, dtype=torch.uint8, device=self.device)
        else:
            pool = torch.full(size, torch.nan, dtype=self.shape.dtype, device=self.device)
        table = torch.randperm(count, generator=self._generator).view(-1, columns)
        return pool[:, 1:], table.to(self.device, torch.int32)
