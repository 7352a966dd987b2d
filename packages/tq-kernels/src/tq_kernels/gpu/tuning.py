"""Tile sizes and warp counts. They are chosen from machine code, and not yet from timings.

Every kernel gets a register limit, because without one ptxas may pick a lower one and spill.
"""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.prepare import PrepareTiles
from tq_kernels.paged import LayerCache, Scoring

_DECODE_ROWS = 16
_MAP_TILE = 128 * 128
"""The most entries of a float32 map that one program holds at a time."""


def shared_bytes(arch: int) -> int:
    """A multiprocessor's shared memory. Each resident block takes 1 KiB more than it asks for."""
    return 1024 * {80: 164, 87: 164, 90: 228, 100: 228, 103: 228}.get(arch, 100)


def _launch(warps: int, stages: int, occupancy: int = 8) -> dict[str, int]:
    """Options that let a multiprocessor hold `occupancy` warps. Its four schedulers divide them."""
    registers = min(255, 512 // cdiv(occupancy, 4) // 8 * 8)
    return {"num_warps": warps, "num_stages": stages, "maxnreg": registers}


class Paging(NamedTuple):
    """How `attend_pages` runs. `occupancy` is the warps that a multiprocessor holds at once."""

    rows: int
    tile: int
    warps: int
    stages: int
    occupancy: int

    def programs(self, kv_heads: int, gpu: Gpu) -> int:
        """Each head's programs. All of them run at once, and end together."""
        return max(1, gpu.multiprocessors * (self.occupancy // self.warps) // kv_heads)

    def options(self) -> dict[str, int]:
        tiles = {"ROWS": self.rows, "TILE": self.tile, "STAGES": self.stages}
        # Many rows fill the left operand, and so do a few if many warps must share each tile.
        tiles["ROWS_LEFT"] = self.rows >= 32 or (self.rows == 16 and self.warps == 8)
        return tiles | _launch(self.warps, self.stages, self.occupancy)


def _widest(cache: LayerCache) -> int:
    return next_power_of_2(
        cache.values.width if cache.latent else max(cache.keys.width, cache.values.width)
    )


def preparing(cache: LayerCache, rows: int, gpu: Gpu) -> tuple[PrepareTiles, dict[str, int]]:
    widest, itemsize = _widest(cache), cache.recent.itemsize
    tile = max(16, min(64, 16384 // (widest * itemsize)))
    warps = 4 if widest <= 128 else 8
    if rows <= _DECODE_ROWS:
        if cache.latent and itemsize == 2:
            tile = max(tile, 32)  # The keys' tile holds the values too.
        entries = next_power_of_2(cache.keys.dim) if cache.keys.dim <= 128 else 64
        tiles = PrepareTiles(
            16, tile, 32, 64 if gpu.arch == 90 and warps == 4 else 32, entries, 32 * warps
        )
        return tiles, _launch(warps, 1, 12 if warps == 4 and cache.keys.dim == widest else 8)
    # Only Hopper multiplies straight from shared memory; the others need registers for a tile.
    block, tile = min(tile, next_power_of_2(rows)), tile if gpu.arch == 90 else min(tile, 32)
    if gpu.arch != 90 and cache.values.dim < widest:
        block = min(block, 32)  # Masking a padded head takes registers too.
    return PrepareTiles(block, tile, 64, 64, 32, 32 * warps), _launch(warps, 2)


def paging(cache: LayerCache, rows: int, scoring: Scoring, gpu: Gpu) -> Paging:
    widest, segments = _widest(cache), cache.keys.segments + cache.values.segments
    is_plain = len(segments) == 2 and cache.keys.width == cache.values.width == widest <= 128
    stages, occupancy = 5, 8
    if widest > 256:
        rows, tile, warps = 16, 64, 8
    elif rows > _DECODE_ROWS:
        rows = min(next_power_of_2(rows), 64 if len(segments) == 2 else 32)
        warps = 4 if widest <= 128 else 8
        tile = 64 if is_plain and gpu.arch == 90 else 32
        stages = 5 if is_plain else 3
    else:
        rows, narrow = max(8, next_power_of_2(rows)), max(s.bits for s in segments) < 4
        tile, warps = 64 if narrow and widest <= 128 and rows == 8 else 32, max(1, widest // 128)
        if not gpu.use_ptx:
            warps *= 2  # The portable look-up holds each code in a register of its own.
        # Anything beyond the plainest loop needs more registers than twelve warps would leave it.
        has_rules = scoring.sliding_window or scoring.soft_cap
        if is_plain and rows == 8 and gpu.use_ptx and not has_rules:
            occupancy = 12

    # A program keeps two tiles of codes in shared memory, with its queries and one tile's weights.
    sides = [cache.keys] if cache.latent else [cache.keys, cache.values]
    codes = sum(
        max(next_power_of_2(s.width), 128 // s.bits) * s.bits // 8 + 4
        for c in sides
        for s in c.segments
    )
    queries = sum(max(next_power_of_2(s.width), 128) for s in cache.keys.segments)
    needed = 2 * tile * codes + 2 * rows * (queries + tile) + 1024
    occupancy = min(occupancy, max(1, shared_bytes(gpu.arch) // needed) * warps)
    return Paging(rows, tile, warps, stages, max(occupancy, warps))


def combining(cache: LayerCache) -> dict[str, int] | None:
    """The options of `combine_pieces`, for values so wide that it is worth a launch."""
    if cache.values.width <= 256:
        return None
    return {"SLOTS": 128, "COLUMNS": 64, **_launch(4, 1)}


def finishing(cache: LayerCache) -> dict[str, int]:
    width = next_power_of_2(cache.values.width)
    entries = max(16, min(next_power_of_2(cache.values.dim), _MAP_TILE // width))
    slots = 16 if combining(cache) else min(128, _MAP_TILE // width)
    warps = 16 if width == 128 else 8
    return {"SLOTS": slots, "ENTRIES": entries, **_launch(warps, 1, warps)}


def encoding(widest: int, gpu: Gpu) -> dict[str, int]:
    """The options of `encode_queue`, for segments up to `widest`."""
    width = next_power_of_2(widest)
    if width <= 128:
        tokens, warps = 64 if gpu.arch == 90 else 32, 4
    else:
        tokens, warps = 8192 // width, 8
    tiles = {"TOKENS": tokens, "WIDTH": width, "THREADS": 32 * warps}
    return tiles | _launch(warps, 3 if width <= 256 else 2)
