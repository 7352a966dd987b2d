"""The running softmax of a block of query rows, in base two, and the scratch memory it lives in."""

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

_EXP2, _ROUGH = (
    tuple(Chebyshev.interpolate(np.exp2, degree, (-0.5, 0.5)).convert(kind=Polynomial).coef)
    for degree in (5, 3)
)
_ROUNDER = 1.5 * 2**23 + 127
"""Adding this leaves the nearest integer, as a biased exponent, in a float32's low bits."""
_ROW_FLOATS = 6 + PAGE_TOKENS // 4
_STEP = np.repeat(np.array([0, -1], np.int32), PAGE_TOKENS)


class Block(NamedTuple):
    """One worker's scratch, for up to `capacity` rows. Row vectors are `stride` floats apart."""

    stride: int
    soft_cap: float
    """In base two, or zero."""
    oldest: Pointer
    """By row, the first position that it attends to."""
    offset: Pointer
    """By row, the score of the keys' mean, which scores from pages leave out."""
    cursor: Pointer
    peak: Pointer
    total: Pointer
    decay: Pointer
    step: Pointer
    weights: Pointer
    """By row, a page's weights as bytes, in units of `step`."""
    scores: Pointer
    queries: Pointer
    output: Pointer
    query_codes: Pointer
    coded_output: Pointer
    spare: Pointer
    panel: Pointer


def row_stride(longest: int) -> int:
    """Room for a vector whose segments are each padded to whole SIMD vectors."""
    return longest + 80 * MAX_SEGMENTS


def scratch_floats(capacity: int, stride: int) -> int:
    return capacity * (_ROW_FLOATS + PAGE_TOKENS + 4 * stride) + (1 + PAGE_TOKENS) * stride + 32


@jit
def carve(address: int, capacity: int, stride: int, soft_cap: float) -> Block:
    """Lay a `Block` over `scratch_floats` floats. `capacity` is a multiple of 16."""
    aligned = (address + 63) // 64 * 64
    peak = pointer(aligned + 64, float32)
    scores = peak + _ROW_FLOATS * capacity
    vectors, size = scores + capacity * PAGE_TOKENS, capacity * stride
    return Block(
        stride=stride,
        soft_cap=soft_cap,
        oldest=pointer(peak + 3 * capacity, int32),
        offset=peak + 4 * capacity,
        cursor=pointer(aligned, int64),
        peak=peak,
        total=peak + capacity,
        decay=peak + 2 * capacity,
        step=peak + 5 * capacity,
        weights=peak + 6 * capacity,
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
    """`x` in lanes `low` up to `high`, and `fill` in the others.

    By bit masks, since LLVM moves a vector of 64 booleans one lane at a time.
    """
    step = pointer(np.int64(_STEP.ctypes.data), int32) + PAGE_TOKENS
    low, high = min(low, PAGE_TOKENS), max(high, 0)
    inside = load(step + -low, PAGE_TOKENS) & (load(step + -high, PAGE_TOKENS) ^ -1)
    filler = view(splat(float32(fill), PAGE_TOKENS), int32)
    return view(view(x, int32) & inside | filler & (inside ^ -1), float32)


@inlined
def _exp2(x: Vector, exact: bool) -> Vector:
    """For `x < 127`, to a relative 2e-7 if `exact` and else 1e-4. Exactly zero from -127 down."""
    x = maximum(x, -127)
    shifted = x + _ROUNDER
    f = x - (shifted - _ROUNDER)
    if exact:
        power = ((((f * _EXP2[5] + _EXP2[4]) * f + _EXP2[3]) * f + _EXP2[2]) * f + _EXP2[1]) * f
        power = power + _EXP2[0]
    else:
        power = ((f * _ROUGH[3] + _ROUGH[2]) * f + _ROUGH[1]) * f + _ROUGH[0]
    return power * view(view(shifted, int32) << 23, float32)


@jit
def cap_scores(block: Block, row: int, offset: float) -> None:
    """Add `offset` to a row's scores, and then apply `soft_cap * tanh(score / soft_cap)`."""
    slot, cap = block.scores + row * PAGE_TOKENS, float32(block.soft_cap)
    exponent = maximum((load(slot, PAGE_TOKENS) + offset) * (-2 * np.log2(np.e) / cap), -60) * -1
    save(slot, splat(float32(-2) * cap, PAGE_TOKENS) / (_exp2(exponent, True) + 1) + cap)


@inlined
def absorb(block: Block, row: int, low: int, high: int, exact: bool) -> None:
    """Turn a row's scores in lanes `low` up to `high` into weights, and the others into zeros.

    `decay[row]` becomes the factor by which all that the row has summed so far must shrink.
    """
    slot = block.scores + row * PAGE_TOKENS
    scores = load(slot, PAGE_TOKENS)
    if high - low < PAGE_TOKENS:
        scores = keep_lanes(scores, low, high, -np.inf)
    highest, decay = max_lane(scores), float32(1)
    if highest > block.peak[row]:
        decay, block.peak[row] = np.exp2(block.peak[row] - highest), highest
    weights = _exp2(scores - block.peak[row], exact)
    save(slot, weights)
    block.total[row] = block.total[row] * decay + sum_lanes(weights)
    block.decay[row] = decay
