"""Implements the online softmax of a block of query rows, in base two, in scratch memory."""

from typing import NamedTuple

import numpy as np
from numba import float32, int32, int64
from numpy.polynomial import Chebyshev, Polynomial

from tq_kernels.cpu.simd import (
    Pointer,
    Vector,
    inlined,
    jit,
    load,
    max_lane,
    maximum,
    pointer,
    save,
    splat,
    sum_lanes,
    view,
)
from tq_kernels.layout import MAX_SEGMENTS, PAGE_TOKENS

_EXP2, _EXP2_ROUGH = (
    tuple(Chebyshev.interpolate(np.exp2, degree, (-0.5, 0.5)).convert(kind=Polynomial).coef)
    for degree in (5, 3)
)
_ROUNDER = 1.5 * 2**23 + 127
"""Adding this leaves the nearest integer, as a biased exponent, in a float32's low bits."""
_ROW_FLOATS = 6 + PAGE_TOKENS // 4
_LANE_MASKS = np.repeat(np.array([0, -1], np.int32), PAGE_TOKENS)


class RowBlock(NamedTuple):
    """Holds one thread's scratch for up to `capacity` rows. Vectors are `stride` floats apart."""

    stride: int
    soft_cap: float
    """The cap is in base two. Zero means that there is none."""
    oldest: Pointer
    """This holds the first position that each row attends to."""
    offset: Pointer
    """This holds each row's score for the keys' mean, which scores from pages leave out."""
    cursor: Pointer
    """This holds the address and the step of `panels.fetch_ahead`."""
    row_max: Pointer
    row_sum: Pointer
    decay: Pointer
    step: Pointer
    weights: Pointer
    """This holds each row's weights for one page as bytes, in units of `step`."""
    scores: Pointer
    queries: Pointer
    output: Pointer
    query_codes: Pointer
    coded_output: Pointer
    spare: Pointer
    panel: Pointer


def row_stride(longest: int) -> int:
    """Returns room for a vector whose segments are each padded to whole SIMD vectors."""
    return longest + 80 * MAX_SEGMENTS


def scratch_floats(capacity: int, stride: int) -> int:
    return capacity * (_ROW_FLOATS + PAGE_TOKENS + 4 * stride) + (1 + PAGE_TOKENS) * stride + 32


@jit
def make_block(address: int, capacity: int, stride: int, soft_cap: float) -> RowBlock:
    """Lays a `RowBlock` over `scratch_floats` floats. `capacity` is a multiple of 16."""
    aligned = (address + 63) // 64 * 64
    row_max = pointer(aligned + 64, float32)
    scores = row_max + _ROW_FLOATS * capacity
    vectors, size = scores + capacity * PAGE_TOKENS, capacity * stride
    return RowBlock(
        stride=stride,
        soft_cap=soft_cap,
        oldest=pointer(row_max + 3 * capacity, int32),
        offset=row_max + 4 * capacity,
        cursor=pointer(aligned, int64),
        row_max=row_max,
        row_sum=row_max + capacity,
        decay=row_max + 2 * capacity,
        step=row_max + 5 * capacity,
        weights=row_max + 6 * capacity,
        scores=scores,
        queries=vectors,
        output=vectors + size,
        query_codes=vectors + 2 * size,
        coded_output=vectors + 3 * size,
        spare=vectors + 4 * size,
        panel=vectors + (4 * size + stride),
    )


@inlined
def keep_lanes(x: Vector, low: int, high: int, fill: float) -> Vector:
    """Returns `x` in lanes `low` up to `high`, and `fill` in the others.

    It uses bit masks, since LLVM moves a vector of 64 booleans one lane at a time.
    """
    masks = pointer(np.int64(_LANE_MASKS.ctypes.data), int32) + PAGE_TOKENS
    low, high = min(low, PAGE_TOKENS), max(high, 0)
    inside = load(masks + -low, PAGE_TOKENS) & (load(masks + -high, PAGE_TOKENS) ^ -1)
    filler = view(splat(float32(fill), PAGE_TOKENS), int32)
    return view(view(x, int32) & inside | filler & (inside ^ -1), float32)


@inlined
def _exp2(x: Vector, exact: bool) -> Vector:
    """Returns `2 ** x` for `x < 127`, which is exactly zero from -127 down.

    The relative error is 2e-7 if `exact`, and 1e-4 otherwise.
    """
    x = maximum(x, -127)
    shifted = x + _ROUNDER
    f = x - (shifted - _ROUNDER)
    if exact:
        power = ((((f * _EXP2[5] + _EXP2[4]) * f + _EXP2[3]) * f + _EXP2[2]) * f + _EXP2[1]) * f
        power = power + _EXP2[0]
    else:
        power = ((f * _EXP2_ROUGH[3] + _EXP2_ROUGH[2]) * f + _EXP2_ROUGH[1]) * f + _EXP2_ROUGH[0]
    return power * view(view(shifted, int32) << 23, float32)


@jit
def cap_scores(block: RowBlock, row: int, offset: float) -> None:
    """Adds `offset` to a row's scores, and then applies `soft_cap * tanh(score / soft_cap)`."""
    slot, cap = block.scores + row * PAGE_TOKENS, float32(block.soft_cap)
    exponent = maximum((load(slot, PAGE_TOKENS) + offset) * (-2 * np.log2(np.e) / cap), -60) * -1
    save(slot, splat(float32(-2) * cap, PAGE_TOKENS) / (_exp2(exponent, True) + 1) + cap)


@inlined
def softmax_step(block: RowBlock, row: int, low: int, high: int, exact: bool) -> None:
    """Turns a row's scores in lanes `low` up to `high` into weights, and the others into zeros.

    `decay[row]` becomes the factor by which the row's earlier sums must be rescaled.
    """
    slot = block.scores + row * PAGE_TOKENS
    scores = load(slot, PAGE_TOKENS)
    if high - low < PAGE_TOKENS:
        scores = keep_lanes(scores, low, high, -np.inf)
    page_max, decay = max_lane(scores), float32(1)
    if page_max > block.row_max[row]:
        decay, block.row_max[row] = np.exp2(block.row_max[row] - page_max), page_max
    weights = _exp2(scores - block.row_max[row], exact)
    save(slot, weights)
    block.row_sum[row] = block.row_sum[row] * decay + sum_lanes(weights)
    block.decay[row] = decay
