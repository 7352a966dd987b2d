"""The running softmax of a block of query rows, in base two, and the scratch memory it lives in."""

from typing import NamedTuple

import numpy as np
from numba import float32, int32, int64

from tq_kernels.cpu.simd import (
    Pointer,
    Vector,
    inlined,
    jit,
    keep_lanes,
    load,
    max_lane,
    maximum,
    pointer,
    save,
    sum_lanes,
    view,
)
from tq_kernels.layout import MAX_SEGMENTS, PAGE_TOKENS

NO_SCORE = -1e30
"""The peak of a row that has seen nothing. Finite, so that differences are never NaN."""

_EXP2 = tuple(
    np.polynomial.Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5))
    .convert(kind=np.polynomial.Polynomial)
    .coef
)
_ROUNDER = 1.5 * 2**23 + 127
"""Adding this leaves the nearest integer, as a biased exponent, in a float32's low bits."""


class Block(NamedTuple):
    """One worker's scratch, for up to `capacity` rows. Row vectors are `stride` floats apart."""

    stride: int
    cursor: Pointer
    peak: Pointer
    total: Pointer
    decay: Pointer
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
    return capacity * (3 + PAGE_TOKENS + 4 * stride) + (1 + PAGE_TOKENS) * stride + 32


@jit
def carve(address: int, capacity: int, stride: int) -> Block:
    """Lay a `Block` over `scratch_floats` floats. `capacity` is a multiple of 16."""
    aligned = (address + 63) // 64 * 64
    peak = pointer(aligned + 64, float32)
    scores = peak + 3 * capacity
    vectors, size = scores + capacity * PAGE_TOKENS, capacity * stride
    return Block(
        stride=stride,
        cursor=pointer(aligned, int64),
        peak=peak,
        total=peak + capacity,
        decay=peak + 2 * capacity,
        scores=scores,
        queries=vectors,
        output=vectors + size,
        query_codes=vectors + 2 * size,
        coded_output=vectors + 3 * size,
        spare=vectors + 4 * size,
        panel=vectors + (4 * size + stride),
    )


@inlined
def _exp2(x: Vector) -> Vector:
    """For `x <= 0`, to a relative 2e-7. Exactly zero from -127 down."""
    x = maximum(x, -127)
    shifted = x + _ROUNDER
    f = x - (shifted - _ROUNDER)
    power = ((((f * _EXP2[5] + _EXP2[4]) * f + _EXP2[3]) * f + _EXP2[2]) * f + _EXP2[1]) * f
    return (power + _EXP2[0]) * view(view(shifted, int32) << 23, float32)


@inlined
def absorb(block: Block, row: int, low: int, high: int) -> None:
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
    weights = _exp2(scores - block.peak[row])
    save(slot, weights)
    block.total[row] = block.total[row] * decay + sum_lanes(weights)
    block.decay[row] = decay
