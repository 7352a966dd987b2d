"""Chooses tile sizes and warp counts. They come from machine code, and not yet from timings.

Every kernel gets a register limit, because without one ptxas may pick a lower one and spill.
"""

from typing import NamedTuple

from tq_kernels.gpu.coded import PageTiles
from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.launch import cdiv, next_power_of_2
from tq_kernels.gpu.prepare import PrepareTiles
from tq_kernels.paged import LayerCache, Scoring

_DECODE_ROWS = 16
_MAP_TILE = 128 * 128
"""One program holds at most this many entries of a float32 map at a time."""


def shared_bytes(arch: int) -> int:
    """Returns a multiprocessor's shared memory. A resident block takes 1 KiB more than it asks."""
    return 1024 * {80: 164, 87: 164, 90: 228, 100: 228, 103: 228}.get(arch, 100)


def _launch(warps: int, stages: int, occupancy: int = 8) -> dict[str, int]:
    """Returns options that fit `occupancy` warps on a multiprocessor's four schedulers."""
    registers = min(255, 512 // cdiv(occupancy, 4) // 8 * 8)
    return {"num_warps": warps, "num_stages": stages, "maxnreg": registers}


def overlaps_launches(gpu: Gpu) -> bool:
    """Returns whether a kernel can start before the previous one ends, as it can from Hopper on."""
    return gpu.arch >= 90


class Paging(NamedTuple):
    """Configures `attend_pages`. A multiprocessor holds `occupancy` warps at once."""

    rows: int
    tile: int
    warps: int
    stages: int
    occupancy: int

    def programs(self, num_kv_heads: int, gpu: Gpu) -> int:
        """Returns the number of programs per KV head, such that all of them run at once."""
        return max(1, gpu.multiprocessors * (self.occupancy // self.warps) // num_kv_heads)

    def tiles(self) -> PageTiles:
        # Many rows fill the left operand, and so do a few if many warps must share each tile.
        rows_on_left = self.rows >= 32 or (self.rows == 16 and self.warps == 8)
        return PageTiles(self.rows, self.tile, self.stages, rows_on_left)

    def options(self) -> dict[str, int]:
        return _launch(self.warps, self.stages, self.occupancy)


def _widest(cache: LayerCache) -> int:
    return next_power_of_2(
        cache.values.width if cache.latent else max(cache.keys.width, cache.values.width)
    )


def preparing(cache: LayerCache, rows: int, gpu: Gpu) -> tuple[PrepareTiles, dict[str, int]]:
    """Returns the tiles and options of `prepare`, where a sequence has up to `rows` rows."""
    widest, itemsize, is_hopper = _widest(cache), cache.recent.itemsize, gpu.arch == 90
    tokens = max(16, min(64, 16384 // (widest * itemsize)))
    warps = 4 if widest <= 128 else 8
    if rows > _DECODE_ROWS:
        block = min(tokens, next_power_of_2(rows))
        if not is_hopper:
            # Only Hopper multiplies straight from shared memory. The others need registers for a
            # tile, and more to mask a padded head.
            tokens = min(tokens, 32)
            block = min(block, 32) if cache.values.dim < widest else block
        return PrepareTiles(block, tokens, 64, 64, 32, 32 * warps), _launch(warps, 2)

    if cache.latent and itemsize == 2:
        tokens = max(tokens, 32)  # The keys' tile holds the values too.
    tiles = PrepareTiles(
        exact_rows=_DECODE_ROWS,
        exact_tokens=tokens,
        mapped_rows=32,
        mapped_columns=64 if is_hopper and warps == 4 else 32,
        mapped_entries=next_power_of_2(cache.keys.dim) if cache.keys.dim <= 128 else 64,
        threads=32 * warps,
    )
    return tiles, _launch(warps, 1, occupancy=12 if _is_plain(cache) else 8)


def _is_plain(cache: LayerCache) -> bool:
    """Tests whether keys and values are one small, unpadded segment each.

    Other layouts need more registers.
    """
    keys, values = cache.keys, cache.values
    is_whole = len(keys.segments) == len(values.segments) == 1
    return is_whole and keys.width == values.width == _widest(cache) <= 128


def paging(cache: LayerCache, rows: int, scoring: Scoring, gpu: Gpu) -> Paging:
    """Returns the configuration of `attend_pages`, where a sequence has up to `rows` rows."""
    widest, segments = _widest(cache), cache.keys.segments + cache.values.segments
    stages, occupancy = 5, 8
    if widest > 256:
        rows, tile, warps = 16, 64, 8
    elif rows > _DECODE_ROWS:
        # Several segments leave registers for fewer rows. So does a wide head, unless it needs no
        # padding and the GPU multiplies straight from shared memory.
        is_light = widest <= 128 or (gpu.arch == 90 and cache.keys.width == widest)
        rows = min(next_power_of_2(rows), 64 if is_light and len(segments) == 2 else 32)
        tile = 64 if _is_plain(cache) and gpu.arch == 90 else 32
        warps = 4 if widest <= 128 else 8
        stages = 5 if _is_plain(cache) else 3
    else:
        rows = max(8, next_power_of_2(rows))
        is_narrow = max(segment.bits for segment in segments) < 4
        tile = 64 if is_narrow and widest <= 128 and rows == 8 else 32
        warps = max(1, widest // 128)
        if not gpu.use_ptx:
            warps *= 2  # The portable look-up holds each code in a register of its own.
        elif _is_plain(cache) and rows == 8 and not (scoring.sliding_window or scoring.soft_cap):
            occupancy = 12
    fitting = max(1, shared_bytes(gpu.arch) // _paging_shared_bytes(cache, rows, tile))
    return Paging(rows, tile, warps, stages, min(occupancy, fitting * warps))


def _paging_shared_bytes(cache: LayerCache, rows: int, tile: int) -> int:
    """Returns a program's shared memory: two tiles of pages, its queries and one tile's weights."""
    stored = cache.keys.segments + (() if cache.latent else cache.values.segments)
    token_bytes = sum(max(16, next_power_of_2(s.width) * s.bits // 8) + 4 for s in stored)
    query_entries = sum(max(128, next_power_of_2(s.width)) for s in cache.keys.segments)
    return 2 * tile * token_bytes + 2 * rows * (query_entries + tile) + 1024


def combining(cache: LayerCache) -> dict[str, int] | None:
    """Returns the options of `combine_pieces`, or None if the values are too narrow to need it."""
    if cache.values.width <= 256:
        return None
    return {"SLOTS": 128, "COLUMNS": 64, **_launch(4, 1)}


def finishing(cache: LayerCache) -> dict[str, int]:
    """Returns the options of `finish_attention`."""
    width = next_power_of_2(cache.values.width)
    entries = max(16, min(next_power_of_2(cache.values.dim), _MAP_TILE // width))
    slots = 16 if combining(cache) else min(128, _MAP_TILE // width)
    warps = 16 if width == 128 else 8
    return {"SLOTS": slots, "ENTRIES": entries, **_launch(warps, 1, warps)}


def encoding(widest: int, gpu: Gpu) -> dict[str, int]:
    """Returns the options of `encode_queue`, for segments of widths up to `widest`."""
    width = next_power_of_2(widest)
    if width <= 128:
        tokens, warps, stages = 64 if gpu.arch == 90 else 32, 4, 3
    elif width == 256:
        tokens, warps, stages = 32, 8, 3
    else:
        tokens, warps, stages = 16, 8, 2 if gpu.arch <= 100 else 1
    return {"TOKENS": tokens, "WIDTH": width, "THREADS": 32 * warps, **_launch(warps, stages)}
