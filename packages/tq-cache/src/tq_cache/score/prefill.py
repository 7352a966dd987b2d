"""Prefill with an engine that knows only uncompressed tokens, such as FlashAttention.

The engine attends to the step's chunks, then to the history a slab at a time, as it is decoded. The
parts are merged by their log-sum-exp, so extra memory does not grow with the history.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

import tq_kernels
from tq_kernels import Batch, LayerCache, Scoring

SLAB_TOKENS = 8192

Pair = tuple[torch.Tensor, torch.Tensor]


class RaggedLengths(NamedTuple):
    """Counts each sequence's queries and keys.

    If causal, the last query aligns with the last key.
    """

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    causal: bool


PrefillEngine = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, RaggedLengths, Scoring], Pair]
"""Takes `[tokens, heads, dim]` queries, keys and values, and returns the output and its lse.

That is a natural logarithm, float32 `[tokens, heads]`. An engine ignores `sink_logits`.
"""


class Chunks(NamedTuple):
    """A batch, with its sequences' counts of old and of new tokens known to the host."""

    batch: Batch
    old: tuple[int, ...]
    new: tuple[int, ...]


class Prefill(NamedTuple):
    """Runs one layer's prefill on an engine that needs uncompressed keys and values.

    `expand` turns keys and values as stored into those that the layer's queries meet.
    """

    engine: PrefillEngine
    scoring: Scoring
    expand: Callable[[torch.Tensor, torch.Tensor], Pair] = lambda *stored: stored

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cache: LayerCache,
        chunks: Chunks,
        out: torch.Tensor,
    ) -> None:
        """Computes what `tq_kernels.attend` does, for the requests in `chunks`."""
        window, sinks = self.scoring.sliding_window, self.scoring.sink_logits
        if not window:
            own = self._run(query, (key, value), RaggedLengths(chunks.new, chunks.new, causal=True))
        for i, end in enumerate(itertools.accumulate(chunks.new)):
            old, new = chunks.old[i], chunks.new[i]
            rows = slice(end - new, end)
            if window:
                # Engines place a window only in a causal call, so the history joins the chunk.
                past = tq_kernels.read(cache, chunks.batch, i, max(0, old - window + 1), old)
                seen = torch.cat([past[0], key[rows]]), torch.cat([past[1], value[rows]])
                output, lse = self._run(
                    query[rows], seen, RaggedLengths((new,), (len(seen[0]),), causal=True)
                )
            else:
                output, lse = own[0][rows], own[1][rows]
                for low in range(0, old, SLAB_TOKENS):
                    slab = tq_kernels.read(cache, chunks.batch, i, low, min(low + SLAB_TOKENS, old))
                    slab_output, slab_lse = self._run(
                        query[rows], slab, RaggedLengths((new,), (len(slab[0]),), causal=False)
                    )
                    share = (slab_lse - lse).sigmoid_()[..., None]
                    output = output.float().mul_(1 - share).addcmul_(slab_output, share)
                    lse = torch.logaddexp(lse, slab_lse)
            if sinks is not None:
                output = output * (lse - sinks).sigmoid_()[..., None]
            out[rows] = output

    def _run(self, query: torch.Tensor, stored: Pair, ragged: RaggedLengths) -> Pair:
        return self.engine(query, *self.expand(*stored), ragged, self.scoring)


def reference_engine(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    ragged: RaggedLengths,
    scoring: Scoring,
) -> Pair:
    """Defines what an engine must compute. It keeps every score in memory."""
    outputs, lses = [], []
    group = query.shape[1] // key.shape[1]
    keys, values = (x.float().repeat_interleave(group, 1).split(ragged.keys) for x in (key, value))
    for q, k, v in zip(query.float().split(ragged.queries), keys, values, strict=True):
        scores = torch.einsum("qhd,thd->hqt", q, k) * scoring.scale
        if scoring.soft_cap:
            scores = scoring.soft_cap * (scores / scoring.soft_cap).tanh()
        if ragged.causal:
            positions = torch.arange(len(k), device=k.device)
            age = positions[-len(q) :, None] - positions
            scores.masked_fill_((age < 0) | (age >= (scoring.sliding_window or len(k))), -torch.inf)
        outputs.append(torch.einsum("hqt,thd->qhd", scores.softmax(-1), v))
        lses.append(scores.logsumexp(-1).T)
    return torch.cat(outputs).to(query.dtype), torch.cat(lses)


def check_engine(
    engine: PrefillEngine,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scoring: Scoring,
) -> None:
    """Tries `engine` on tensors like these. Raises `ValueError` if it computes something else."""
    generator = torch.Generator().manual_seed(0)
    scoring = replace(
        scoring, scale=query.shape[-1] ** -0.5, sliding_window=scoring.sliding_window and 17
    )

    def sample(like: torch.Tensor, counts: tuple[int, ...]) -> torch.Tensor:
        """The result is strided, as the model's own tensors and the decoded slabs are."""
        _, heads, dim = like.shape
        return torch.randn(sum(counts), heads, 2, dim, generator=generator).to(like)[:, :, 1]

    slab = RaggedLengths((37,), (70,), causal=bool(scoring.sliding_window))
    for ragged in RaggedLengths((5, 33), (40, 33), causal=True), slab:
        q = sample(query, ragged.queries)
        k, v = sample(key, ragged.keys), sample(value, ragged.keys)
        results = engine(q, k, v, ragged, scoring), reference_engine(q, k, v, ragged, scoring)
        for name, got, wanted in zip(("output", "log-sum-exp"), *results, strict=True):
            # Rounding to bfloat16 moves these by up to 0.02, and a wrong mask or base by 0.5.
            if got.shape != wanted.shape or not (got - wanted).abs().max() < 0.08:
                raise ValueError(f"its {name} differs from PyTorch's")
