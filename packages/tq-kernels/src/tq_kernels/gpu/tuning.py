"""Tile sizes and warp counts. They are chosen from machine code, and not yet from timings.

Every kernel gets a register limit, because without one ptxas may pick a lower one and spill.
"""

from typing import NamedTuple

from triton import next_power_of_2

from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.prepare import PrepareTiles
from tq_kernels.paged import LayerCache

_DECODE_ROWS = 16
_REGISTERS = 65536
"""Of one multiprocessor."""
_MAP_TILE = 128 * 128
"""The most entries of a float32 map that one program holds at a time."""


class Paging(NamedTuple):
    """How `attend_pages` runs. `occupancy` is the warps that a multiprocessor holds at once."""

    rows: int
    tile: int
    warps: int
    stages: int
    occupancy: int

    def programs(self, kv_heads: int, gpu: Gpu) -> int:
        """Each head's programs. All of them run at once, and end together."""
        return max(1, gpu.multiprocessors * self.occupancy // self.warps // kv_heads)

    def options(self) -> dict[str, int]:
        registers = min(255, _REGISTERS // (32 * self.occupancy) // 8 * 8)
        launch = {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": registers}
        return {"ROWS": self.rows, "TILE": self.tile, **launch}


def _widest(cache: LayerCache) -> int:
    return next_power_of_2(
        cache.values.width if cache.latent else max(cache.keys.width, cache.values.width)
    )


def preparing(cache: LayerCache, rows: int, gpu: Gpu) -> tuple[PrepareTiles, dict[str, int]]:
    widest = _widest(cache)
    tile = max(16, min(64, 16384 // (widest * cache.recent.itemsize)))
    launch = {"num_warps": 4 if widest <= 128 else 8, "num_stages": 2, "maxnreg": 255}
    entries = next_power_of_2(cache.keys.dim) if cache.keys.dim <= 128 else 64
    threads = 32 * launch["num_warps"]
    if rows <= _DECODE_ROWS:
        if cache.latent and cache.recent.itemsize == 2:
            tile = max(tile, 32)
        return PrepareTiles(16, tile, 32, 64 if widest <= 128 else 32, entries, threads), launch | {
            "num_stages": 1,
            "maxnreg": 168 if widest <= 128 else 255,
        }
    # Only Hopper multiplies straight from shared memory; the others need registers for a tile.
    block, tile = min(tile, next_power_of_2(rows)), tile if gpu.arch == 90 else min(tile, 32)
    if gpu.arch != 90 and cache.values.dim < widest:
        block = min(block, 32)  # Masking a padded head takes registers too.
    return PrepareTiles(block, tile, 64, 64, 32, threads), launch


def paging(cache: LayerCache, rows: int, gpu: Gpu) -> Paging:
    widest = _widest(cache)
    if rows > _DECODE_ROWS:
        block = min(next_power_of_2(rows), 64 if widest <= 256 else 16)
        whole = len(cache.keys.segments) == len(cache.values.segments) == 1
        tile = 64 if widest <= 128 and whole else 32
        return Paging(block, tile, 4 if widest <= 128 else 8, stages=3, occupancy=8)
    narrow = max(segment.bits for segment in cache.keys.segments + cache.values.segments) < 4
    tile = 64 if narrow and widest <= 128 and rows <= 8 else 32
    warps = max(1, widest // 128)
    if not gpu.use_ptx:
        warps *= 2  # The portable look-up holds each code in a register of its own.
    occupancy = 12 if rows <= 8 and widest <= 128 else 8
    return Paging(max(8, next_power_of_2(rows)), tile, warps, 5 if widest <= 256 else 3, occupancy)


def combining(cache: LayerCache) -> dict[str, int] | None:
    """The options of `combine_pieces`, for values so wide that it is worth a launch."""
    if cache.values.width <= 256:
        return None
    return {"SLOTS": 128, "COLUMNS": 64, "num_warps": 4, "num_stages": 3, "maxnreg": 255}


def finishing(cache: LayerCache) -> dict[str, int]:
    width = next_power_of_2(cache.values.width)
    entries = max(16, min(next_power_of_2(cache.values.dim), _MAP_TILE // width))
    slots = 16 if combining(cache) else min(128, _MAP_TILE // width)
    return {"SLOTS": slots, "ENTRIES": entries, "num_warps": 8, "num_stages": 1, "maxnreg": 255}


def encoding(widest: int) -> dict[str, int]:
    """The options of `encode_queue`, for segments up to `widest`."""
    width = next_power_of_2(widest)
    tokens, warps = (
        (64, 4) if width <= 128 else (2 * _MAP_TILE // 4 // width * (2 if width == 256 else 1), 8)
    )
    return {
        "TOKENS": tokens,
        "WIDTH": width,
        "THREADS": 32 * warps,
        "num_warps": warps,
        "num_stages": 3 if width <= 256 else 1,
        "maxnreg": 255,
    }
