"""Implements the host's side of the queue in which new tokens wait for the encoder's launch."""

import functools
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton.language as tl

from tq_core import ShapedCodec
from tq_kernels import tables
from tq_kernels.gpu import tuning
from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.encode import RoundingTables, SegmentRecord, encode_queue
from tq_kernels.gpu.launch import KernelLaunch, cdiv
from tq_kernels.gpu.staging import QueueEntry, Staging
from tq_kernels.layout import MAX_SEGMENTS, Placement
from tq_kernels.paged import QUEUE_BYTES, Batch, LayerCache

_MAX_ENTRIES = 256
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class _SegmentTable(NamedTuple):
    """Holds a layer's `SegmentRecord`s on the device. Records with no heads pad the table."""

    table: torch.Tensor
    num_segments: int
    widest: int
    referenced: tuple[torch.Tensor, ...]
    """The table holds the addresses of these tensors, so they must stay alive."""


class EncoderQueue:
    """Tracks the layers that have staged tokens since the encoder's last launch."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._entries: torch.Tensor | None = None
        self._waiting: list[tuple[_SegmentTable, Staging]] = []
        self._nbytes = 0

    def has_room(self, cache: LayerCache, num_tokens: int) -> bool:
        """Returns whether a layer's tokens fit.

        An empty queue takes any number of tokens. All tokens in the queue must have the same dtype.
        """
        if not self._waiting:
            return True
        nbytes = num_tokens * cache.num_kv_heads * cache.recent.shape[-1] * cache.recent.itemsize
        return (
            len(self._waiting) < _MAX_ENTRIES
            and self._nbytes + nbytes <= QUEUE_BYTES
            and self._waiting[0][1].vectors.dtype == cache.recent.dtype
        )

    def add(self, cache: LayerCache, batch: Batch, num_tokens: int) -> Staging:
        """Allocates room for a layer's tokens. A launch of `stage_tokens` must then fill it."""
        pool = cache.recent
        if self._entries is None:
            self._entries = pool.new_empty(_MAX_ENTRIES, len(QueueEntry._fields), dtype=torch.int64)
        if cache not in _segment_tables:
            _segment_tables[cache] = _build_segment_table(cache)
        staging = Staging(
            self._entries[len(self._waiting)],
            _segment_tables[cache].table,
            pool.new_empty(num_tokens, cache.num_kv_heads, pool.shape[-1]),
            pool.new_empty(num_tokens, dtype=torch.int64),
            batch.page_table,
        )
        self._waiting.append((_segment_tables[cache], staging))
        self._nbytes += staging.vectors.nbytes
        return staging

    def drain(self) -> list[KernelLaunch]:
        """Empties the queue, and returns the launch that encodes its tokens, if it held any."""
        waiting, self._waiting, self._nbytes = self._waiting, [], 0
        if not waiting:
            return []
        staged = [staging.vectors for _, staging in waiting]
        num_segments = max(segments.num_segments for segments, _ in waiting)
        options = tuning.encoding(max(segments.widest for segments, _ in waiting), self._gpu)
        grid = (
            cdiv(max(len(vectors) for vectors in staged), options["TOKENS"]),
            max(vectors.shape[1] for vectors in staged),
            len(waiting) * num_segments,
        )
        indirect = tuple(
            tensor
            for segments, staging in waiting
            for tensor in (segments.table, *segments.referenced, staging.vectors, staging.slots)
        )
        arguments = self._entries, _rounding_tables(staged[0].device), num_segments
        options = {**options, "DTYPE": _DTYPES[staged[0].dtype]}
        return [KernelLaunch(encode_queue, grid, arguments, options, indirect)]


# A cache's first store copies its records to the device, so it must precede any graph capture.
_segment_tables: weakref.WeakKeyDictionary[LayerCache, _SegmentTable] = weakref.WeakKeyDictionary()


@functools.cache
def _rounding_tables(device: torch.device) -> RoundingTables:
    arrays = tables.NEAREST_CODE, tables.NEAREST_LEVEL, tables.TARGET_RMS, tables.DITHER
    return RoundingTables(*(torch.tensor(array, device=device) for array in arrays))


def _build_segment_table(cache: LayerCache) -> _SegmentTable:
    records, referenced = [], [cache.pages]
    for codec, place, offset, inputs in _stored_segments(cache):
        origins = (
            codec.mean[0, inputs.start :],
            codec.analysis[0, inputs.start, place.start :],
            codec.probe[0, inputs.start, place.start :],
            codec.feedback[0, place.start, place.start :],
        )
        referenced += [codec.mean, codec.analysis, codec.probe, codec.feedback]
        mean, analysis, probe, feedback = (origin.data_ptr() for origin in origins)
        records.append(
            SegmentRecord(
                mean,
                analysis,
                probe,
                feedback,
                codec_dim=codec.dim,
                codec_width=codec.width,
                first_input=offset + inputs.start,
                num_inputs=len(inputs),
                token_dim=cache.recent.shape[-1],
                num_kv_heads=cache.num_kv_heads,
                width=place.width,
                bits=place.bits,
                is_dithered=cache.latent or offset == cache.value_offset,
                pages=cache.pages.data_ptr(),
                block_stride=cache.pages.stride(0),
                head_stride=cache.pages.stride(1),
                offset=place.offset,
                token_stride=place.token_stride,
                byte_stride=place.byte_stride,
                scale_offset=place.scale_offset + 2 * place.scale_half,
            )
        )
    empty = [(0,) * len(SegmentRecord._fields)] * (2 * MAX_SEGMENTS - len(records))
    table = torch.tensor([*records, *empty], dtype=torch.int64, device=cache.pages.device)
    return _SegmentTable(
        table, len(records), max(record.width for record in records), tuple(referenced)
    )


def _stored_segments(cache: LayerCache) -> Iterator[tuple[ShapedCodec, Placement, int, range]]:
    """Yields each stored segment's codec, placement, vector offset in a token, and input range."""
    keys, values, layout = cache.keys, cache.values, cache.layout
    assert isinstance(keys, ShapedCodec)
    assert isinstance(values, ShapedCodec)
    if cache.latent:
        # The keys' codec is two codecs side by side, and neither reads the other's inputs.
        for place in layout.key_placements:
            if place.start < values.width:
                yield keys, place, 0, range(values.dim)
            else:
                yield keys, place, 0, range(values.dim, keys.dim)
    else:
        for place in layout.key_placements:
            yield keys, place, 0, range(keys.dim)
        for place in layout.value_placements:
            yield values, place, keys.dim, range(values.dim)
