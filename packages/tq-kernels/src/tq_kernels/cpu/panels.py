"""Expands a page's codes to int8 panels in the first-level cache, and multiplies with them.

A panel is `[groups, lanes, 4]`: four consecutive terms of the sum for each output lane, which is
how byte dot products take them. For keys the lanes are tokens; for values, coordinates. Expanding
a page once serves any number of queries.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, int32, uint8, uint16, uint32, uint64

from tq_kernels.cpu.isa import dot8, lookup
from tq_kernels.cpu.simd import (
    Pointer,
    Vector,
    concat,
    convert,
    halves,
    inlined,
    interleave,
    jit,
    load,
    pointer,
    prefetch,
    save,
    splat,
    view,
)
from tq_kernels.layout import LEVEL_BIAS, PAGE_TOKENS, Placement
from tq_kernels.tables import LEVELS, MASKS, PARTS, PLANES, SHIFTS

_GROUP_BYTES = 4 * PAGE_TOKENS
_TOKEN_GROUPS = PAGE_TOKENS // 4

Pair = tuple[int, int]


class _Expansion(NamedTuple):
    """Says where a segment's codes are, and where their levels go.

    In the panel, a row's words are `word_step` bytes apart, and its parts `part_step` bytes.
    """

    source: Pointer
    panel: Pointer
    bias: int
    word_step: int
    part_step: int
    cursor: Pointer


@inlined
def fetch_ahead(cursor: Pointer) -> None:
    """Prefetches from the address `cursor[0]`, and advances it by twice `cursor[1]`.

    Every inner loop calls this. Prefetching a page in bursts stalls as long as not prefetching.
    """
    address, step = cursor[0], cursor[1]
    prefetch(pointer(address, uint8))
    prefetch(pointer(address + step, uint8))
    cursor[0] = address + 2 * step


@inlined
def num_columns(place: Placement) -> int:
    """Returns a plane's byte columns. It shifts, since division is too slow for every page."""
    return place.width >> (PARTS[place.bits] // 4 + 1)


@jit
def count_prefetches(place: Placement, rows: int) -> int:
    """Returns roughly how often one segment of one page calls `fetch_ahead`."""
    return place.width // 4 // PARTS[place.bits] + rows * (place.width // 8)


@inlined
def _every_fourth(source: Pointer, stride: int, far: int) -> Vector:
    low = concat(load(source, 16), load(source + 4 * stride, 16))
    high = concat(load(source + far, 16), load(source + (far + 4 * stride), 16))
    return view(concat(low, high), uint32)


@inlined
def _transposed(source: Pointer, stride: int, far: int) -> tuple[Vector, Vector, Vector, Vector]:
    """Loads four 32-bit words from eight rows and eight more at `far`, as one vector per word."""
    a, b = _every_fourth(source, stride, far), _every_fourth(source + stride, stride, far)
    c = _every_fourth(source + 2 * stride, stride, far)
    d = _every_fourth(source + 3 * stride, stride, far)
    ab_low, ab_high = interleave(a, b)
    cd_low, cd_high = interleave(c, d)
    first, second = interleave(view(ab_low, uint64), view(cd_low, uint64))
    third, fourth = interleave(view(ab_high, uint64), view(cd_high, uint64))
    return view(first, uint32), view(second, uint32), view(third, uint32), view(fourth, uint32)


@inlined
def _levels(bits: int) -> Vector:
    return load(pointer(np.int64(LEVELS.ctypes.data), uint8) + 16 * bits, 16)


@inlined
def _field(plane: Vector, bits: int, pair: int, index: int) -> Vector:
    return plane >> SHIFTS[bits, pair, index] & MASKS[bits, pair, index] * 0x01010101


@inlined
def _save_levels(target: Pointer, levels: Vector, far: int) -> None:
    """Saves `levels`. If `far` is not zero, the second half goes `far` bytes after the first."""
    if far:
        low, high = halves(levels)
        save(target, low)
        save(target + far, high)
    else:
        save(target, levels)


@inlined
def _decode_words(
    bits: int, planes: tuple[Vector, Vector, Vector], table: Vector, target: Pointer, steps: Pair
) -> None:
    """Looks up the levels of every part in one word of each plane, and saves them."""
    stride, far = steps
    for pair in range(PARTS[bits] // 2):
        nibbles = _field(planes[0], bits, pair, 0)
        nibbles = nibbles | _field(planes[1], bits, pair, 1) | _field(planes[2], bits, pair, 2)
        low, high = nibbles & 0x0F0F0F0F, nibbles >> 4 & 0x0F0F0F0F
        _save_levels(target + 2 * pair * stride, lookup(table, view(low, uint8)), far)
        _save_levels(target + (2 * pair + 1) * stride, lookup(table, view(high, uint8)), far)


@inlined
def _expand_as(bits: int, shape: Pair, strides: Pair, folded: bool, expansion: _Expansion) -> None:
    """Expands a segment of `shape` (rows, words) with `strides` (row, plane) into the panel.

    `folded` is for eight rows, which fill only half a vector. Their later words fill the rest.
    """
    rows, words = shape
    row_stride, plane_stride = strides
    far, steps = 8 * row_stride, (expansion.part_step, 0)
    if folded:
        words //= 2
        far, steps = 4 * words, (expansion.part_step, words * expansion.word_step)
    table = _levels(bits) + expansion.bias
    # Go backwards, so that a ragged last vector is overwritten by the part that it runs into.
    for row in range((rows - 1) // 16 * 16, -1, -16):
        for word in range(0, words, 4):
            start = expansion.source + (row * row_stride + 4 * word)
            target = expansion.panel + (4 * row + word * expansion.word_step)
            fetch_ahead(expansion.cursor)
            a = b = c = _transposed(start, row_stride, far)
            if PLANES[bits] == 3:
                b = _transposed(start + plane_stride, row_stride, far)
                c = _transposed(start + 2 * plane_stride, row_stride, far)
            _decode_words(bits, (a[0], b[0], c[0]), table, target, steps)
            if word + 1 < words:
                _decode_words(bits, (a[1], b[1], c[1]), table, target + expansion.word_step, steps)
            if word + 2 < words:
                _decode_words(
                    bits, (a[2], b[2], c[2]), table, target + 2 * expansion.word_step, steps
                )
            if word + 3 < words:
                _decode_words(
                    bits, (a[3], b[3], c[3]), table, target + 3 * expansion.word_step, steps
                )


@jit
def _expand(bits: int, shape: Pair, strides: Pair, expansion: _Expansion) -> None:
    """Calls `_expand_as`, inlining copies in which the bits, or the shape too, are constants.

    The constant shapes are those of head sizes 128 and 64 that gain the most.
    """
    four, three = np.int64(4), np.int64(3)
    if bits == 4 and strides[0] == PAGE_TOKENS:
        _expand_as(four, (shape[0], _TOKEN_GROUPS), (PAGE_TOKENS, 0), False, expansion)
    elif bits == 4 and strides[0] == 32:
        _expand_as(four, (PAGE_TOKENS, 8), (32, 0), False, expansion)
    elif bits == 4:
        _expand_as(four, shape, strides, False, expansion)
    elif bits == 3 and shape[0] == 8:
        _expand_as(three, (8, _TOKEN_GROUPS), (PAGE_TOKENS, 8 * PAGE_TOKENS), True, expansion)
    elif bits == 3 and strides[0] == 24:
        _expand_as(three, (PAGE_TOKENS, 2), (24, 8), False, expansion)
    elif bits == 3:
        _expand_as(three, shape, strides, False, expansion)
    elif bits == 2:
        _expand_as(np.int64(2), shape, strides, False, expansion)
    else:
        _expand_as(np.int64(1), shape, strides, False, expansion)


@inlined
def key_groups(place: Placement) -> int:
    parts = PARTS[place.bits]
    return parts * ((num_columns(place) + 3) // 4)


@jit
def expand_keys(page: Pointer, place: Placement, panel: Pointer, cursor: Pointer) -> None:
    """Fills `panel` with levels plus `LEVEL_BIAS`, part by part, each padded to a whole group."""
    columns = num_columns(place)
    words = (columns + 3) // 4
    part_step = words * _GROUP_BYTES
    expansion = _Expansion(page + place.offset, panel, LEVEL_BIAS, _GROUP_BYTES, part_step, cursor)
    _expand(place.bits, (PAGE_TOKENS, words), (place.token_stride, columns), expansion)


@inlined
def value_lanes(place: Placement) -> int:
    return (place.width + 63) // 64 * 64


@inlined
def value_group_bytes(place: Placement) -> int:
    """Returns a group's size, with one spare vector for a ragged last part to overrun into."""
    return 4 * value_lanes(place) + 64


@inlined
def _four_tokens(source: Pointer, stride: int) -> Vector:
    """Loads 16 columns of four rows, as one 32-bit word per column."""
    ab_low, ab_high = interleave(load(source, 16), load(source + stride, 16))
    cd_low, cd_high = interleave(load(source + 2 * stride, 16), load(source + 3 * stride, 16))
    first, second = interleave(view(ab_low, uint16), view(cd_low, uint16))
    third, fourth = interleave(view(ab_high, uint16), view(cd_high, uint16))
    return view(concat(concat(first, second), concat(third, fourth)), uint32)


@jit
def _expand_latent(source: Pointer, place: Placement, panel: Pointer, cursor: Pointer) -> None:
    """Does the work of `expand_values` for a segment that is stored as a key."""
    bits, stride, columns = place.bits, place.token_stride, num_columns(place)
    for group in range(_TOKEN_GROUPS):
        for column in range((columns - 1) // 16 * 16, -1, -16):
            fetch_ahead(cursor)
            start = source + (4 * group * stride + column)
            a = b = c = _four_tokens(start, stride)
            if PLANES[bits] == 3:
                b = _four_tokens(start + columns, stride)
                c = _four_tokens(start + 2 * columns, stride)
            target = panel + (group * value_group_bytes(place) + 4 * column)
            _decode_words(bits, (a, b, c), _levels(bits), target, (4 * columns, 0))


@jit
def expand_values(page: Pointer, place: Placement, panel: Pointer, cursor: Pointer) -> None:
    """Fills `panel` with signed levels, with the lanes ordered part by part."""
    if place.byte_stride == 1:
        _expand_latent(page + place.offset, place, panel, cursor)
        return
    columns = num_columns(place)
    expansion = _Expansion(
        page + place.offset, panel, 0, value_group_bytes(place), 4 * columns, cursor
    )
    _expand(place.bits, (columns, _TOKEN_GROUPS), (PAGE_TOKENS, columns * PAGE_TOKENS), expansion)


@inlined
def _broadcast_word(four_bytes: Pointer) -> Vector:
    return view(splat(pointer(four_bytes, int32)[0], 64), uint8)


@inlined
def key_products(panel: Pointer, query: Pointer, groups: int, cursor: Pointer) -> Vector:
    """Multiplies an int8 query with 64 tokens.

    Group `i` shares a 16-bit sum with group `i + groups / 2`.
    """
    acc = splat(int32(0), 64)
    for i in range(groups // 2):
        j = i + groups // 2
        fetch_ahead(cursor)
        acc = dot8(
            acc,
            load(panel + i * _GROUP_BYTES, _GROUP_BYTES),
            _broadcast_word(query + 4 * i),
            load(panel + j * _GROUP_BYTES, _GROUP_BYTES),
            _broadcast_word(query + 4 * j),
        )
    return convert(acc, float32)


@inlined
def value_products(panel: Pointer, weights: Pointer, stride: int, cursor: Pointer) -> Vector:
    """Multiplies uint8 weights with 64 lanes. Token `t` shares a 16-bit sum with `t + 32`."""
    acc = splat(int32(0), 64)
    for i in range(_TOKEN_GROUPS // 2):
        j = i + _TOKEN_GROUPS // 2
        fetch_ahead(cursor)
        acc = dot8(
            acc,
            _broadcast_word(weights + 4 * i),
            load(panel + i * stride, _GROUP_BYTES),
            _broadcast_word(weights + 4 * j),
            load(panel + j * stride, _GROUP_BYTES),
        )
    return convert(acc, float32)


@inlined
def scales(page: Pointer, place: Placement) -> Vector:
    """Returns one segment's scales for a page's tokens, as float32."""
    pairs = load(pointer(page + place.scale_offset, uint32), PAGE_TOKENS)
    return view(pairs >> 16 * place.scale_half << 16, float32)
