"""Grids, tile sizes and scratch. None of them depends on the length of a history."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from tq_core import Codec
from tq_kernels import tables
from tq_kernels.gpu.coded import attend_pages, map_queries
from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.encode import store_tokens
from tq_kernels.gpu.exact import finish_attention
from tq_kernels.gpu.memory import Encoder, Exact, Maps, Pages, Rows, Sequences
from tq_kernels.layout import Placement
from tq_kernels.paged import Batch, LayerCache

_DECODE_ROWS = 16
_WARPS_PER_MULTIPROCESSOR = 12
_MAX_SPLITS = 256
_STORE_TOKENS = 16
_MAP_COLUMNS = 64


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class Side(NamedTuple):
    """The compile-time shape of the keys, or of the values."""

    dim: int
    width: int
    placements: tuple[Placement, ...]


def run(launches: list[Launch], device: torch.device) -> None:
    with torch.cuda.device(device if device.type == "cuda" else -1):
        for kernel, grid, arguments, options in launches:
            kernel[grid](*arguments, **options)


def _sides(cache: LayerCache) -> dict[str, Side]:
    def side(codec: Codec, placements: tuple[Placement, ...]) -> Side:
        return Side(codec.dim, codec.width, placements)

    return {
        "KEYS": side(cache.keys, cache.layout.key_placements),
        "VALUES": side(cache.values, cache.layout.value_placements),
    }


def _rows(tensor: torch.Tensor) -> Rows:
    return Rows(tensor, *tensor.stride()[:2])


def _maps(codec: Codec) -> Maps:
    return Maps(codec.mean, codec.synthesis)


def _encoder(codec: Any) -> Encoder:
    return Encoder(codec.mean, codec.analysis, codec.feedback, codec.probe)


def _describe(cache: LayerCache, batch: Batch) -> tuple[Pages, Exact, Exact, Sequences]:
    def exact(pool: torch.Tensor, table: torch.Tensor) -> Exact:
        block, head, token, _ = pool.stride()
        return Exact(
            pool, block, head, token, pool.shape[2], table, table.stride(0), table.shape[1]
        )

    return (
        Pages(cache.pages, cache.pages.stride(0), cache.pages.stride(1), batch.page_table),
        exact(cache.recent, batch.recent_table),
        exact(cache.sinks, batch.sink_table),
        Sequences(batch.query_starts, batch.seq_lens, batch.exact_starts, cache.num_sinks),
    )


@functools.cache
def _nearest(device: torch.device) -> torch.Tensor:
    """`[bits, code or level, cell]`"""
    return torch.from_numpy(np.stack([tables.NEAREST_CODE, tables.NEAREST_LEVEL], 1)).to(device)


def store_launches(
    key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch
) -> list[Launch]:
    widest = max(cache.keys.width, cache.values.width)
    return [
        Launch(
            store_tokens,
            (cdiv(len(key), _STORE_TOKENS), cache.num_kv_heads, 2),
            (
                *(_rows(key), _rows(value), _encoder(cache.keys), _encoder(cache.values)),
                *_describe(cache, batch),
                *(_nearest(key.device), batch.page_table.stride(0), batch.size),
            ),
            {
                **_sides(cache),
                "TOKENS": _STORE_TOKENS,
                "num_warps": 4 if widest <= 128 else 8,
                "num_stages": 2 if widest <= 256 else 1,
            },
        )
    ]


def _page_options(cache: LayerCache, rows: int) -> dict[str, int]:
    layout, widest = cache.layout, max(cache.keys.width, cache.values.width)
    if rows > _DECODE_ROWS:
        return {
            "ROWS": 64 if widest <= 256 else 32,
            "TILE": 64,
            "num_warps": 4 if widest <= 128 else 8,
            "num_stages": 3,
        }
    narrow = max(segment.bits for segment in layout.keys + layout.values) < 4
    return {
        "ROWS": max(8, next_power_of_2(rows)),
        "TILE": 64 if narrow and widest <= 128 else 32,
        "num_warps": 1 if widest <= 128 else 2 if widest <= 256 else 4,
        "num_stages": 5,
    }


def _finish_options(cache: LayerCache, rows: int, gpu: Gpu) -> dict[str, int]:
    row_bytes = next_power_of_2(max(cache.keys.dim, cache.values.dim)) * cache.recent.itemsize
    tile = max(16, min(64, 16384 // row_bytes))
    if rows > _DECODE_ROWS:
        # Only Hopper multiplies straight from shared memory; the others need registers for a tile.
        columns = tile if gpu.arch == 90 else min(tile, 32)
        return {"ROWS": tile, "TILE": columns, "SPLITS": 1, "num_warps": 4, "num_stages": 2}
    rows = max(4, next_power_of_2(rows))
    splits = max(1, 8192 // (rows * next_power_of_2(cache.values.width)))
    return {"ROWS": rows, "TILE": tile, "SPLITS": splits, "num_warps": 4, "num_stages": 2}


def attend_launches(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: LayerCache,
    batch: Batch,
    scale: float,
    out: torch.Tensor,
    gpu: Gpu,
) -> list[Launch]:
    (tokens, heads, _), kv_heads = query.shape, cache.num_kv_heads
    group, scale = heads // kv_heads, scale * math.log2(math.e)
    rows = batch.max_query_len * group
    paging, finishing = _page_options(cache, rows), _finish_options(cache, rows, gpu)
    blocks = kv_heads * max(batch.size, tokens * group // paging["ROWS"])
    programs = gpu.multiprocessors * _WARPS_PER_MULTIPROCESSOR // paging["num_warps"]
    splits = max(1, min(programs // blocks, _MAX_SPLITS))

    mapped = query.new_empty((tokens, heads, cache.keys.width), dtype=torch.bfloat16)
    offsets = query.new_empty((tokens, heads), dtype=torch.float32)
    partials = query.new_empty((tokens, heads, splits, cache.values.width), dtype=torch.float32)
    log_totals = query.new_empty((tokens, heads, splits), dtype=torch.float32)
    pages, recent, sinks, sequences = _describe(cache, batch)
    shape = {**_sides(cache), "GROUP": group}
    map_rows = 64 if rows > _DECODE_ROWS else 16
    return [
        Launch(
            map_queries,
            (cdiv(tokens * group, map_rows), kv_heads, cdiv(cache.keys.width, _MAP_COLUMNS)),
            (_rows(query), _maps(cache.keys), mapped, offsets, scale, tokens * group),
            {"KEYS": shape["KEYS"], "GROUP": group, "ROWS": map_rows, "COLUMNS": _MAP_COLUMNS},
        ),
        Launch(
            attend_pages,
            (cdiv(rows, paging["ROWS"]) * splits, kv_heads, batch.size),
            (
                mapped,
                offsets,
                partials,
                log_totals,
                pages,
                sequences,
                batch.page_table.stride(0),
                splits,
            ),
            {**shape, **paging, "PTX": gpu.use_ptx},
        ),
        Launch(
            finish_attention,
            (cdiv(rows, finishing["ROWS"]), kv_heads, batch.size),
            (
                *(_rows(query), _rows(key), _rows(value), _rows(out)),
                *(_maps(cache.values), recent, sinks, sequences),
                *(partials, log_totals, scale, splits),
            ),
            {**shape, **finishing},
        ),
    ]
