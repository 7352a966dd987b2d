"""Implements the kernels in plain PyTorch.

The CPU and GPU kernels are tested against this module, and other devices run it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from tq_core import Codec, Segment, ShapedCodec
from tq_kernels.layout import PAGE_TOKENS, PAIR_BYTES, Placement, from_planes, to_planes
from tq_kernels.paged import NO_SCORE, Batch, LayerCache, Scoring
from tq_kernels.tables import DITHER

SLAB_TOKENS = 512


class _Sequence(NamedTuple):
    """Describes a sequence whose new tokens are at positions `start` up to `end`."""

    index_in_batch: int
    rows: slice
    exact_start: int
    start: int
    end: int


def _sequences(batch: Batch) -> Iterator[_Sequence]:
    starts = (batch.query_starts - batch.query_starts[0]).tolist()
    lengths = zip(batch.exact_starts.tolist(), batch.seq_lens.tolist(), strict=True)
    for i, (exact_start, end) in enumerate(lengths):
        if new := starts[i + 1] - starts[i]:
            yield _Sequence(i, slice(starts[i], starts[i + 1]), exact_start, end - new, end)


def _slots(
    pool: torch.Tensor, block_table: torch.Tensor, positions: torch.Tensor
) -> tuple[torch.Tensor, slice, torch.Tensor]:
    """Returns an index into an exact pool that selects `[positions, num_kv_heads, dim]`."""
    block_tokens = pool.shape[2]
    return (
        block_table[positions // block_tokens % len(block_table)],
        slice(None),
        positions % block_tokens,
    )


def _page_bytes(
    segment: Segment, place: Placement, block_table: torch.Tensor, positions: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns each position's block, and the offsets of its code bytes and its scale bytes."""
    slot = positions[:, None] % PAGE_TOKENS
    code = torch.arange(segment.code_bytes, device=positions.device)
    scale = torch.arange(2 * segment.scales, device=positions.device) + 2 * place.scale_half
    return (
        block_table[positions // PAGE_TOKENS, None],
        place.offset + slot * place.token_stride + code * place.byte_stride,
        place.scale_offset + 4 * slot + scale // 4 * PAIR_BYTES + scale % 4,
    )


def _stored_codecs(cache: LayerCache) -> list[tuple[Codec, tuple[Placement, ...]]]:
    layout = cache.layout
    keys, values = (cache.keys, layout.key_placements), (cache.values, layout.value_placements)
    return [keys] if cache.latent else [keys, values]


def _exact_tokens(key: torch.Tensor, value: torch.Tensor, cache: LayerCache) -> torch.Tensor:
    return key if cache.latent else torch.cat([key, value], -1)


def read_pages(
    cache: LayerCache, block_table: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """Decodes tokens to float32 `[positions, num_kv_heads, dim]`, laid out like exact tokens."""
    pages, decoded = cache.pages.transpose(0, 1), []
    for codec, placements in _stored_codecs(cache):
        codes, scales = [], []
        for segment, place in zip(codec.segments, placements, strict=True):
            blocks, code_bytes, scale_bytes = _page_bytes(segment, place, block_table, positions)
            codes.append(from_planes(pages[:, blocks, code_bytes], place.bits))
            scales.append(pages[:, blocks, scale_bytes].contiguous().view(torch.bfloat16))
        decoded.append(codec.decode(torch.cat(codes, -1), torch.cat(scales, -1)))
    return torch.cat(decoded, -1).transpose(0, 1)


def read(cache: LayerCache, batch: Batch, sequence: int, low: int, out: torch.Tensor) -> None:
    """Fills `out` with one sequence's tokens from position `low` on.

    Every position is fetched from all three pools, because choosing first would need the host.
    """
    positions = torch.arange(low, low + len(out), device=out.device)
    coded = read_pages(cache, batch.page_table[sequence], positions)
    sinks = cache.sinks[_slots(cache.sinks, batch.sink_table[sequence], positions)]
    recent = cache.recent[_slots(cache.recent, batch.recent_table[sequence], positions)]
    positions = positions[:, None, None]
    # Quantization error can carry a float16 value past the largest one.
    largest = torch.finfo(out.dtype).max
    coded = coded.clamp(-largest, largest)
    older = torch.where(positions < cache.num_sinks, sinks, coded.to(out.dtype))
    torch.where(positions < batch.exact_starts[sequence], older, recent, out=out)


def encode(
    codec: Codec, x: torch.Tensor, start: int, holds_values: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Encodes `[heads, tokens, dim]` from position `start` on. Values are dithered by position."""
    if not holds_values or not isinstance(codec, ShapedCodec):
        return codec.encode(x)
    slots = torch.arange(start, start + x.shape[1], device=x.device) % PAGE_TOKENS
    return codec.encode(x, torch.tensor(DITHER, device=x.device)[slots])


def store(key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch) -> None:
    """Encodes the new tokens into pages, and copies recent tokens and sinks to their pools."""
    pages = cache.pages.transpose(0, 1)
    ring_tokens = batch.recent_table.shape[1] * cache.recent.shape[2]
    for i, rows, _, start, end in _sequences(batch):
        positions = torch.arange(start, end, device=key.device)
        inputs = [(key, True)] if cache.latent else [(key, False), (value, True)]
        stored = zip(inputs, _stored_codecs(cache), strict=True)
        for (x, holds_values), (codec, placements) in stored:
            codes, scales = encode(codec, x[rows].transpose(0, 1), start, holds_values)
            by_segment = scales.split([segment.scales for segment in codec.segments], -1)
            for segment, place, scale in zip(codec.segments, placements, by_segment, strict=True):
                blocks, code_bytes, scale_bytes = _page_bytes(
                    segment, place, batch.page_table[i], positions
                )
                segment_codes = codes.narrow(-1, place.start, place.width)
                pages[:, blocks, code_bytes] = to_planes(segment_codes, place.bits)
                pages[:, blocks, scale_bytes] = scale.contiguous().view(torch.uint8)
        exact = _exact_tokens(key[rows], value[rows], cache)
        for pool, block_table, kept in (
            (cache.recent, batch.recent_table, positions >= end - ring_tokens),
            (cache.sinks, batch.sink_table, positions < cache.num_sinks),
        ):
            pool[_slots(pool, block_table[i], positions[kept])] = exact[kept]


def _slabs(
    sequence: _Sequence, chunk: torch.Tensor, cache: LayerCache, batch: Batch, oldest: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields the positions and tokens that a sequence's queries may see, in bounded slabs."""
    i, _, exact_start, start, end = sequence

    def runs(low: int, high: int) -> Iterator[torch.Tensor]:
        for first in range(max(low, oldest), high, SLAB_TOKENS):
            yield torch.arange(first, min(first + SLAB_TOKENS, high), device=chunk.device)

    for positions in runs(0, min(cache.num_sinks, exact_start)):
        yield positions, cache.sinks[_slots(cache.sinks, batch.sink_table[i], positions)]
    for positions in runs(cache.num_sinks, exact_start):
        yield positions, read_pages(cache, batch.page_table[i], positions)
    for positions in runs(exact_start, start):
        yield positions, cache.recent[_slots(cache.recent, batch.recent_table[i], positions)]
    for positions in runs(start, end):
        yield positions, chunk[positions - start]


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: LayerCache,
    batch: Batch,
    scoring: Scoring,
    out: torch.Tensor,
) -> None:
    """Fills `out` with attention over the slabs, merging them by their log-sum-exp."""
    for sequence in _sequences(batch):
        rows = sequence.rows
        queries = query[rows].float().unflatten(1, (cache.num_kv_heads, -1)) * scoring.scale
        query_positions = torch.arange(sequence.start, sequence.end, device=query.device)[
            :, None, None, None
        ]
        result, lse = queries.new_zeros(()), queries.new_full((), NO_SCORE)
        chunk = _exact_tokens(key[rows], value[rows], cache)
        if scoring.sink_logits is not None:
            lse = scoring.sink_logits.view(cache.num_kv_heads, -1, 1)
        window = scoring.sliding_window or sequence.end
        for positions, slab in _slabs(sequence, chunk, cache, batch, sequence.start - window + 1):
            keys = slab[..., : cache.keys.dim].float()
            values = slab.narrow(-1, cache.value_offset, cache.values.dim).float()
            scores = torch.einsum("qhgd,thd->qhgt", queries, keys)
            if scoring.soft_cap:
                scores = scoring.soft_cap * (scores / scoring.soft_cap).tanh()
            scores.masked_fill_(
                (positions > query_positions) | (positions <= query_positions - window), -torch.inf
            )
            new_lse = torch.logaddexp(lse, scores.logsumexp(-1, keepdim=True))
            added = torch.einsum("qhgt,thd->qhgd", (scores - new_lse).exp(), values)
            result, lse = result * (lse - new_lse).exp() + added, new_lse
        out[rows] = result.flatten(1, 2).to(out.dtype)
