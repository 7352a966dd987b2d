"""Arguments, grids and scratch for the kernels. None of them depends on a history's length."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton import cdiv

from tq_core import Codec
from tq_kernels import tables
from tq_kernels.gpu import tuning
from tq_kernels.gpu.coded import attend_pages
from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.encode import TOKENS
from tq_kernels.gpu.exact import finish_attention
from tq_kernels.gpu.history import READ_ENTRIES, read_history
from tq_kernels.gpu.memory import LOG2_E, Encoder, Exact, Maps, Pages, Rows, Sequences, Softmax
from tq_kernels.gpu.prepare import MAP_COLUMNS, prepare
from tq_kernels.layout import PAGE_TOKENS, Placement
from tq_kernels.paged import Batch, LayerCache, Scoring


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    indirect: tuple[torch.Tensor, ...] = ()
    """Tensors that the kernel reaches through addresses in memory. This keeps them alive."""


@dataclass(frozen=True)
class Side:
    """The compile-time shape of the keys or the values."""

    dim: int
    width: int
    offset: int
    """In an exact token. Values with none are the keys' leading part."""
    placements: tuple[Placement, ...]


def run(launches: list[Launch], device: torch.device) -> None:
    with torch.cuda.device(device if device.type == "cuda" else -1):
        for kernel, grid, arguments, options, _ in launches:
            kernel[grid](*arguments, **options)


def _shape(cache: LayerCache) -> dict[str, Any]:
    """Every kernel's options. Without a register limit, ptxas may pick a lower one and spill."""
    keys, values, layout = cache.keys, cache.values, cache.layout
    return {
        "KEYS": Side(keys.dim, keys.width, 0, layout.key_placements),
        "VALUES": Side(values.dim, values.width, cache.value_offset, layout.value_placements),
        "maxnreg": 255,
    }


def _rows(tensor: torch.Tensor) -> Rows:
    return Rows(tensor, *tensor.stride()[:2])


def _maps(codec: Codec) -> Maps:
    return Maps(codec.mean, codec.synthesis)


def _encoder(codec: Any) -> Encoder:
    return Encoder(codec.mean, codec.analysis, codec.feedback, codec.probe)


def _describe(
    cache: LayerCache, batch: Batch, window: int | None
) -> tuple[Pages, Exact, Exact, Sequences]:
    def exact(pool: torch.Tensor, table: torch.Tensor) -> Exact:
        block, head, token, _ = pool.stride()
        return Exact(
            pool, block, head, token, pool.shape[2], table, table.stride(0), table.shape[1]
        )

    return (
        Pages(cache.pages, cache.pages.stride(0), cache.pages.stride(1), batch.page_table),
        exact(cache.recent, batch.recent_table),
        exact(cache.sinks, batch.sink_table),
        Sequences(
            batch.query_starts,
            batch.seq_lens,
            batch.exact_starts,
            cache.num_sinks,
            window or 0,
            tl.constexpr(window is not None),
        ),
    )


@functools.cache
def _nearest(device: torch.device) -> torch.Tensor:
    """`[bits, code or level, cell]`"""
    return torch.from_numpy(np.stack([tables.NEAREST_CODE, tables.NEAREST_LEVEL], 1)).to(device)


def _softmax(scoring: Scoring) -> Softmax:
    """Absent members are zero."""
    cap, sinks = scoring.soft_cap, scoring.sink_logits
    return Softmax(
        scoring.scale * LOG2_E.value,
        (cap or 0) * LOG2_E.value,
        0 if sinks is None else sinks,
        tl.constexpr(cap is not None),
        tl.constexpr(sinks is not None),
    )


def _storing(
    key: torch.Tensor, value: torch.Tensor, cache: LayerCache, described: tuple[Any, ...]
) -> tuple[Any, ...]:
    encoders = _encoder(cache.keys), _encoder(cache.values)
    return _rows(key), _rows(value), *encoders, *described, _nearest(key.device)


def _prepare(
    mapping: Any, storing: Any, tokens: int, group: int, cache: LayerCache, batch: Batch
) -> Launch:
    options = tuning.preparing(cache, batch.max_query_len * group if mapping else 0)
    blocks = max(cdiv(tokens * group, options["ROWS"]), cdiv(tokens, TOKENS.value))
    jobs = cdiv(cache.keys.width, MAP_COLUMNS.value) if mapping else 0
    jobs += 2 - cache.latent if storing else 0
    sizes = tokens * group, batch.size, batch.page_table.stride(0)
    roles = {"GROUP": group, "MAP": bool(mapping), "STORE": bool(storing)}
    return Launch(
        prepare,
        (blocks, cache.num_kv_heads, jobs),
        (*(mapping or [None] * 5), *(storing or [None] * 9), *sizes),
        {**_shape(cache), **options, **roles},
    )


def store_launches(
    key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch
) -> list[Launch]:
    storing = _storing(key, value, cache, _describe(cache, batch, None))
    return [_prepare(None, storing, len(key), 1, cache, batch)]


def read_launches(
    cache: LayerCache, batch: Batch, sequence: int, low: int, out: torch.Tensor, *, gpu: Gpu
) -> list[Launch]:
    high, codecs = low + len(out), (cache.keys, cache.values)
    runs = sum(cdiv(codec.dim, READ_ENTRIES.value) for codec in codecs[: 2 - cache.latent])
    grid = cdiv(high, PAGE_TOKENS) - low // PAGE_TOKENS, cache.num_kv_heads, runs
    where = batch.page_table.stride(0), sequence, low, high
    arguments = _rows(out), *map(_maps, codecs), *_describe(cache, batch, None), *where
    return [Launch(read_history, grid, arguments, {**_shape(cache), "PTX": gpu.use_ptx})]


def attend_launches(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: LayerCache,
    batch: Batch,
    scoring: Scoring,
    out: torch.Tensor,
    *,
    gpu: Gpu,
    store: bool = False,
    paging: tuning.Paging | None = None,
) -> list[Launch]:
    """`store` makes it a whole step. `paging` replaces the usual choice, for sweeps."""
    (tokens, heads, _), kv_heads = query.shape, cache.num_kv_heads
    group = heads // kv_heads
    rows = batch.max_query_len * group
    paging, finishing = (
        paging or tuning.paging(cache, rows, gpu),
        tuning.finishing(cache, rows, gpu),
    )
    splits = paging.splits(kv_heads * max(batch.size, cdiv(tokens * group, paging.rows)), gpu)

    mapped = query.new_empty((tokens, heads, cache.keys.width), dtype=torch.bfloat16)
    offsets = query.new_empty((tokens, heads), dtype=torch.float32)
    partials = query.new_empty((tokens, heads, splits, cache.values.width), dtype=torch.float32)
    log_totals = query.new_empty((tokens, heads, splits), dtype=torch.float32)
    pages, recent, sinks, sequences = _describe(cache, batch, scoring.sliding_window)
    softmax = _softmax(scoring)

    mapping = _rows(query), _maps(cache.keys), mapped, offsets, softmax.scale
    storing = _storing(key, value, cache, (pages, recent, sinks, sequences)) if store else None
    shape, results = {**_shape(cache), "GROUP": group}, (partials, log_totals)
    tiles = {"ROWS": paging.rows, "TILE": paging.tile, "PTX": gpu.use_ptx}
    tensors = map(_rows, (query, key, value, out))
    return [
        _prepare(mapping, storing, tokens, group, cache, batch),
        Launch(
            attend_pages,
            (cdiv(rows, paging.rows) * splits, kv_heads, batch.size),
            (mapped, offsets, *results, pages, sequences, softmax, pages.table.stride(0), splits),
            {**shape, **tiles, "num_warps": paging.warps, "num_stages": paging.stages},
        ),
        Launch(
            finish_attention,
            (cdiv(rows, finishing["ROWS"]), kv_heads, batch.size),
            (*tensors, _maps(cache.values), recent, sinks, sequences, softmax, *results, splits),
            {**shape, **finishing},
        ),
    ]
