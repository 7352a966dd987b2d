"""Implements small float32 linear algebra on pointers. Every length is a multiple of 16."""

from numba import float32

from tq_kernels.cpu.simd import Pointer, jit, load, save, splat, sum_lanes


@jit
def fill_zeros(target: Pointer, count: int) -> None:
    for i in range(0, count, 16):
        save(target + i, splat(float32(0), 16))


@jit
def rescale(target: Pointer, factor: float, count: int) -> None:
    for i in range(0, count, 16):
        save(target + i, load(target + i, 16) * factor)


@jit
def add_scaled(target: Pointer, source: Pointer, factor: float, count: int) -> None:
    for i in range(0, count, 16):
        save(target + i, load(source + i, 16) * factor + load(target + i, 16))


@jit
def dot(a: Pointer, b: Pointer, count: int) -> float:
    acc = splat(float32(0), 16)
    for i in range(0, count, 16):
        acc = load(a + i, 16) * load(b + i, 16) + acc
    return sum_lanes(acc)


@jit
def add_product(target: Pointer, vector: Pointer, matrix: Pointer, rows: int, columns: int) -> None:
    """Computes `target += vector @ matrix`. Unlike other lengths, `rows` may be any number."""
    wide = columns // 64 * 64
    for column in range(0, wide, 64):
        acc = load(target + column, 64)
        for row in range(rows):
            acc = load(matrix + (row * columns + column), 64) * vector[row] + acc
        save(target + column, acc)
    for column in range(wide, columns, 16):
        rest = load(target + column, 16)
        for row in range(rows):
            rest = load(matrix + (row * columns + column), 16) * vector[row] + rest
        save(target + column, rest)
