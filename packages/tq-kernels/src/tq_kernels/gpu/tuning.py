"""Tile sizes and warp counts. They are chosen from machine code, and not yet from timings."""

from typing import NamedTuple

from triton import next_power_of_2

from tq_kernels.gpu.device import Gpu
from tq_kernels.paged import LayerCache

_DECODE_ROWS = 16
_MAX_SPLITS = 256


class Paging(NamedTuple):
    """How `attend_pages` runs. Splitting aims at `occupancy` warps a multiprocessor."""

    rows: int
    tile: int
    warps: int
    stages: int
    occupancy: int = 12

    def splits(self, blocks: int, gpu: Gpu) -> int:
        return max(
            1, min(gpu.multiprocessors * self.occupancy // self.warps // blocks, _MAX_SPLITS)
        )


def _widest(cache: LayerCache) -> int:
    return next_power_of_2(
        cache.values.width if cache.latent else max(cache.keys.width, cache.values.width)
    )


def preparing(cache: LayerCache, rows: int) -> dict[str, int]:
    widest = max(segment.width for segment in cache.keys.segments + cache.values.segments)
    return {
        "ROWS": 64 if rows > _DECODE_ROWS else 16,
        "num_warps": 4 if widest <= 128 else 8,
        "num_stages": 2 if widest <= 256 else 1,
    }


def paging(cache: LayerCache, rows: int, gpu: Gpu) -> Paging:
    widest = _widest(cache)
    if rows > _DECODE_ROWS:
        block = min(next_power_of_2(rows), 64 if widest <= 256 else 16)
        whole = len(cache.keys.segments) == len(cache.values.segments) == 1
        return Paging(
            block, 64 if widest <= 128 and whole else 32, 4 if widest <= 128 else 8, stages=3
        )
    narrow = max(segment.bits for segment in cache.keys.segments + cache.values.segments) < 4
    tile = 64 if narrow and widest <= 128 and rows <= 8 else 32
    warps = max(1, widest // 128)
    if not gpu.use_ptx:
        warps *= 2  # The portable look-up holds each code in a register of its own.
    return Paging(max(8, next_power_of_2(rows)), tile, warps, 5 if widest <= 256 else 2)


def finishing(cache: LayerCache, rows: int, gpu: Gpu) -> dict[str, int]:
    widest = _widest(cache)
    tile = max(16, min(64, 16384 // (widest * cache.recent.itemsize)))
    launch = {"num_warps": 4 if widest <= 128 else 8, "num_stages": 2}
    if rows > _DECODE_ROWS:
        # Only Hopper multiplies straight from shared memory; the others need registers for a tile.
        block, tile = min(tile, next_power_of_2(rows)), tile if gpu.arch == 90 else min(tile, 32)
        if gpu.arch != 90 and cache.values.dim < widest:
            block = min(block, 32)  # Masking a padded head takes registers too.
        return {"ROWS": block, "TILE": tile, "SPLITS": 1, **launch}
    block = max(4, next_power_of_2(rows))
    return {
        "ROWS": block,
        "TILE": min(tile, 32),
        "SPLITS": max(1, 8192 // (block * widest)),
        **launch,
    }
