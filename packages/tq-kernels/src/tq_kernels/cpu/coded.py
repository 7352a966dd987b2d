"""Implements attention over pages in 8-bit integer arithmetic.

Queries and softmax weights are rounded to bytes. That error is about a tenth of a 4-bit code's.
"""

import mmap

import numpy as np
from numba import float32, int8, int32, uint8

from tq_kernels.cpu import memory, panels
from tq_kernels.cpu.linear import add_product, add_scaled, dot, fill_zeros
from tq_kernels.cpu.memory import CodecView, PoolView
from tq_kernels.cpu.simd import (
    Pointer,
    convert,
    halves,
    inlined,
    jit,
    load,
    max_lane,
    pointer,
    save,
)
from tq_kernels.cpu.softmax import RowBlock, cap_scores, keep_lanes, softmax_step
from tq_kernels.layout import LEVEL_BIAS, MAX_SEGMENTS, PAGE_TOKENS, Placement
from tq_kernels.tables import PARTS

_OS_PAGE = np.int64(mmap.PAGESIZE)
_PREFETCH_DISTANCE = 2
"""The kernel prefetches the page that is this many after the current one."""
_TLB_BURST = 8
"""A prefetch that misses the TLB stalls. Touching this many pages at once overlaps the stalls."""
_TINY = 1e-30
_QUERY_HEADER = 2
"""A row's slot for a key segment holds two floats, the step and the bias, and then the bytes."""


@jit
def attend_pages(
    block: RowBlock,
    rows: int,
    keys: CodecView,
    values: CodecView,
    pages: PoolView,
    source: tuple[int, ...],
) -> None:
    """Starts `block`'s softmax with positions `low` up to `high` of one sequence and KV head."""
    seq, head, low, high, page_bytes = source
    for row in range(rows):
        _map_query(block, row, keys, head)
        fill_zeros(block.coded_output + row * block.stride, block.stride)
    num_prefetches = 0
    for codec in keys, values:
        for segment in range(codec.num_segments):
            num_prefetches += panels.count_prefetches(memory.placement(codec, segment), rows)
    block.cursor[1] = page_bytes // (2 * num_prefetches) + 1
    next_untouched, last = low // PAGE_TOKENS, (high - 1) // PAGE_TOKENS
    for column in range(next_untouched, last + 1):
        if next_untouched <= column + _PREFETCH_DISTANCE:
            for later in range(next_untouched, min(next_untouched + _TLB_BURST, last + 1)):
                memory.prefetch_range(
                    memory.block_at(pages, seq, head, later), page_bytes, _OS_PAGE
                )
            next_untouched += _TLB_BURST
        page = memory.block_at(pages, seq, head, column)
        block.cursor[0] = memory.block_address(
            pages, seq, head, min(column + _PREFETCH_DISTANCE, last)
        )
        first = max(low - column * PAGE_TOKENS, 0)
        end = min(high - column * PAGE_TOKENS, PAGE_TOKENS)
        for segment in range(keys.num_segments):
            _score(block, rows, page, memory.placement(keys, segment), segment)
        for row in range(rows):
            if block.soft_cap:
                cap_scores(block, row, block.offset[row])
            softmax_step(
                block, row, max(first, block.oldest[row] - column * PAGE_TOKENS), end, False
            )
        lane = 0
        for segment in range(values.num_segments):
            place = memory.placement(values, segment)
            _accumulate(block, rows, page, place, block.coded_output + lane, first, end)
            lane += panels.value_lanes(place)
    for row in range(rows):
        _unmap(block, row, values, head)


@inlined
def _query_slot(block: RowBlock, row: int, segment: int) -> Pointer:
    return block.query_codes + (row * block.stride + segment * (block.stride // MAX_SEGMENTS))


@jit
def _map_query(block: RowBlock, row: int, keys: CodecView, head: int) -> None:
    """Maps one row's query into each key segment's space, and rounds it to int8."""
    query, mapped = block.queries + row * block.stride, block.panel
    block.offset[row] = dot(query, pointer(keys.mean, float32) + head * keys.dim, keys.dim)
    for segment in range(keys.num_segments):
        place = memory.placement(keys, segment)
        synthesis = pointer(keys.synthesis, float32) + (head * keys.width + place.start) * keys.dim
        parts, count = PARTS[place.bits], 4 * panels.key_groups(place)
        fill_zeros(mapped, count)
        for part in range(parts):
            for column in range(place.width // parts):
                direction = synthesis + (column * parts + part) * keys.dim
                mapped[part * (count // parts) + column] = dot(query, direction, keys.dim)
        # The step keeps each entry within int8, and the four that share a 16-bit sum within 256.
        step = float32(_TINY)
        for i in range(0, count // 2, 2):
            a, b = abs(mapped[i]), abs(mapped[i + 1])
            c, d = abs(mapped[i + count // 2]), abs(mapped[i + count // 2 + 1])
            step = max(step, max(a, b, c, d) * float32(1 / 127), (a + b + c + d) * float32(1 / 254))
        slot, code_sum = _query_slot(block, row, segment), float32(0)
        for i in range(count):
            code = np.rint(mapped[i] / step)
            pointer(slot + _QUERY_HEADER, int8)[i] = int32(code)
            code_sum += code
        slot[0], slot[1] = step, code_sum * LEVEL_BIAS


@inlined
def _score(block: RowBlock, rows: int, page: Pointer, place: Placement, segment: int) -> None:
    """Adds one key segment's term to the scores of every row, for one page."""
    panel, groups = pointer(block.panel, uint8), panels.key_groups(place)
    panels.expand_keys(page, place, panel, block.cursor)
    save(block.spare, panels.scales(page, place))
    for row in range(rows):
        slot, scores = _query_slot(block, row, segment), block.scores + row * PAGE_TOKENS
        products = panels.key_products(
            panel, pointer(slot + _QUERY_HEADER, uint8), groups, block.cursor
        )
        term = (products - slot[1]) * slot[0] * load(block.spare, PAGE_TOKENS)
        save(scores, term + load(scores, PAGE_TOKENS) if segment else term)


@inlined
def _accumulate(
    block: RowBlock,
    rows: int,
    page: Pointer,
    place: Placement,
    output: Pointer,
    first: int,
    end: int,
) -> None:
    """Rounds every row's weights to bytes, and adds one value segment's weighted sum."""
    panel, lanes = pointer(block.panel, uint8), panels.value_lanes(place)
    stride = panels.value_group_bytes(place)
    panels.expand_values(page, place, panel, block.cursor)
    save(block.spare, keep_lanes(panels.scales(page, place), first, end, 0))
    # Rounding has a long chain of dependent steps. In a loop of their own, the rows overlap.
    for row in range(rows):
        row_scores = block.scores + row * PAGE_TOKENS
        weights = load(row_scores, PAGE_TOKENS) * load(block.spare, PAGE_TOKENS)
        early, late = halves(weights)
        step = max_lane(early + late) * float32(1 / 255) + float32(_TINY)
        save(
            pointer(block.weights, uint8) + row * PAGE_TOKENS,
            convert(convert(weights * (float32(1) / step) + 0.5, int32), uint8),
        )
        block.step[row] = step
    for row in range(rows):
        codes, step = pointer(block.weights, uint8) + row * PAGE_TOKENS, block.step[row]
        for lane in range(0, lanes, 64):
            acc = output + (row * block.stride + lane)
            products = panels.value_products(panel + 4 * lane, codes, stride, block.cursor)
            save(acc, products * step + load(acc, 64) * block.decay[row])


@jit
def _unmap(block: RowBlock, row: int, values: CodecView, head: int) -> None:
    """Maps a row's output back to model coordinates, and adds the mean's score to `row_max`."""
    coded, output = block.coded_output + row * block.stride, block.output + row * block.stride
    for segment in range(values.num_segments):
        place = memory.placement(values, segment)
        parts = PARTS[place.bits]
        columns = place.width // parts
        for part in range(parts):
            for column in range(columns):
                block.spare[place.start + column * parts + part] = coded[part * columns + column]
        coded = coded + panels.value_lanes(place)
    synthesis = pointer(values.synthesis, float32) + head * values.width * values.dim
    add_product(output, block.spare, synthesis, values.width, values.dim)
    value_mean = pointer(values.mean, float32) + head * values.dim
    add_scaled(output, value_mean, block.row_sum[row], values.dim)
    if not block.soft_cap:
        block.row_max[row] += block.offset[row]
