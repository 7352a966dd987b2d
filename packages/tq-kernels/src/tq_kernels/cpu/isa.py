"""Emits the two operations that portable IR expresses badly: byte look-up and byte dot product."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from tq_kernels.cpu.simd import I32, Lowering, call, shuffle

I16 = ir.IntType(16)


def _features(context: Any) -> set[str]:
    triple, _, features = context.codegen().magic_tuple()
    enabled = {name[1:] for name in features.split(",") if name.startswith("+")}
    return enabled | ({"neon"} if triple.startswith(("aarch64", "arm64")) else set())


def _by_register(
    builder: ir.IRBuilder, registers: int, emit: Callable[..., ir.Value], *vectors: ir.Value
) -> ir.Value:
    """Applies `emit` to each of a power-of-two number of slices, and joins the results."""
    if registers == 1:
        return emit(*vectors)
    results = []
    for half in range(2):
        sliced = [
            shuffle(builder, v, v, range(half * v.type.count // 2, (half + 1) * v.type.count // 2))
            for v in vectors
        ]
        results.append(_by_register(builder, registers // 2, emit, *sliced))
    return shuffle(builder, results[0], results[1], range(2 * results[0].type.count))


_SHUFFLES = (
    ("avx512bw", 64, "llvm.x86.avx512.pshuf.b.512"),
    ("avx2", 32, "llvm.x86.avx2.pshuf.b"),
    ("ssse3", 16, "llvm.x86.ssse3.pshuf.b.128"),
    ("neon", 16, "llvm.aarch64.neon.tbl1.v16i8"),
)


def emit_lookup(
    builder: ir.IRBuilder, features: set[str], table: ir.Value, indices: ir.Value
) -> ir.Value:
    lanes = indices.type.count
    for feature, size, name in _SHUFFLES:
        if feature in features and size <= lanes:
            repeated = shuffle(builder, table, table, [i % 16 for i in range(size)])
            return _by_register(
                builder,
                lanes // size,
                lambda part: call(builder, name, part.type, repeated, part),  # noqa: B023
                indices,
            )
    result = indices
    for i in range(lanes):
        entry = builder.extract_element(table, builder.extract_element(indices, I32(i)))
        result = builder.insert_element(result, entry, I32(i))
    return result


def emit_dot8(
    builder: ir.IRBuilder, features: set[str], acc: ir.Value, *operands: ir.Value
) -> ir.Value:
    def sum_neighbours(x: ir.Value) -> ir.Value:
        even, odd = (shuffle(builder, x, x, range(i, x.type.count, 2)) for i in range(2))
        return builder.add(even, odd)

    def vnni(acc: ir.Value, *operands: ir.Value) -> ir.Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * acc.type.count}"
        words = [builder.bitcast(operand, acc.type) for operand in operands]
        return call(
            builder,
            name,
            acc.type,
            call(builder, name, acc.type, acc, *words[:2]),
            *words[2:],
        )

    def multiply_add(acc: ir.Value, *operands: ir.Value) -> ir.Value:
        shorts = ir.VectorType(I16, 2 * acc.type.count)
        on_bytes, on_shorts = {
            8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
            16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
        }[acc.type.count]
        sums = builder.add(*(call(builder, on_bytes, shorts, *operands[i : i + 2]) for i in (0, 2)))
        ones = ir.Constant(shorts, [1] * shorts.count)
        return builder.add(acc, call(builder, on_shorts, acc.type, sums, ones))

    def portable(acc: ir.Value, *operands: ir.Value) -> ir.Value:
        shorts = ir.VectorType(I16, 4 * acc.type.count)
        products = [
            builder.mul(builder.zext(unsigned, shorts), builder.sext(signed, shorts))
            for unsigned, signed in (operands[:2], operands[2:])
        ]
        sums = sum_neighbours(builder.add(*products))
        widened = builder.sext(sums, ir.VectorType(I32, sums.type.count))
        return builder.add(acc, sum_neighbours(widened))

    if "avx512bw" in features:
        lanes = 16
    elif "avx2" in features:
        lanes = 8
    else:
        lanes = 4
    if features & {"avx512vnni", "avxvnni"}:
        emit = vnni
    elif "avx2" in features:
        emit = multiply_add
    else:
        emit = portable
    return _by_register(builder, acc.type.count // lanes, emit, acc, *operands)


@intrinsic
def lookup(_: Any, table: Any, indices: Any) -> Lowering:
    """Returns `table[indices]`, for a table of 16 bytes and byte indices below 16."""
    return indices(table, indices), lambda c, b, s, args: emit_lookup(b, _features(c), *args)


@intrinsic
def dot8(_: Any, acc: Any, unsigned0: Any, signed0: Any, unsigned1: Any, signed1: Any) -> Lowering:
    """Adds to each int32 lane the eight products of the bytes that lie in it.

    The four products in each 16-bit half of a lane must sum within int16, whatever their signs.
    That lets processors without a dot instruction widen once for two vectors.
    """
    signature = acc(acc, unsigned0, signed0, unsigned1, signed1)
    return signature, lambda c, b, s, args: emit_dot8(b, _features(c), *args)
