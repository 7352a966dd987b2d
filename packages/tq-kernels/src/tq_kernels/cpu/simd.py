"""Adds typed pointers and fixed-size vectors to numba, with one meaning on every processor.

Vectors may be wider than the machine's registers; LLVM splits them. Lane counts are literals.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Pointer = Any
Vector = Any
Lowering = tuple[Any, Callable[..., Any]] | None

I32 = ir.IntType(32)

_INTERNAL = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
jit = numba.njit(**_INTERNAL)
inlined = numba.njit(**_INTERNAL, forceinline=True)


class PointerType(types.CPointer):
    """Behaves like a C pointer: adding an integer advances it by that many elements."""


class VectorType(types.Type):
    def __init__(self, dtype: types.Number, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")


register_model(PointerType)(models.PointerModel)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, order: Any) -> ir.Value:
    order = list(order)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(order)), order))


def _broadcast(context: Any, builder: Any, value: Any, source: Any, vector: VectorType) -> Any:
    if isinstance(source, VectorType):
        return value
    empty = ir.Constant(context.get_value_type(vector), None)
    first = builder.insert_element(
        empty, context.cast(builder, value, source, vector.dtype), I32(0)
    )
    return shuffle(builder, first, first, [0] * vector.lanes)


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Lowering:
    """Casts an integer address, or another pointer, to a pointer to `dtype`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convert = builder.inttoptr if isinstance(address, types.Integer) else builder.bitcast
        return convert(args[0], context.get_value_type(signature.return_type))

    return PointerType(dtype.dtype)(address, dtype), lower


@type_callable(operator.add)
def _type_advance(_: Any) -> Any:
    return lambda a, b: a if isinstance(a, PointerType) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, PointerType, types.Integer)
def _advance(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.intp)])


@intrinsic(prefer_literal=True)
def load(_: Any, source: Any, lanes: Any) -> Lowering:
    vector = VectorType(source.dtype, lanes.literal_value)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(args[0], context.get_value_type(vector).as_pointer())
        return builder.load(address, align=1)

    return vector(source, lanes), lower


@intrinsic
def save(_: Any, target: Any, vector: Any) -> Lowering:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.bitcast(args[0], args[1].type.as_pointer()), align=1)

    return types.void(target, vector), lower


@intrinsic
def prefetch(_: Any, source: Any) -> Lowering:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        read, into_level_2, data = I32(0), I32(2), I32(1)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), args[0], read, into_level_2, data)

    return types.void(source), lower


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Lowering:
    vector = VectorType(value, lanes.literal_value)
    return vector(value, lanes), lambda c, b, s, args: _broadcast(c, b, args[0], value, vector)


@intrinsic
def view(_: Any, vector: Any, dtype: Any) -> Lowering:
    """Reinterprets the same bits as lanes of another type."""
    result = VectorType(dtype.dtype, vector.lanes * vector.dtype.bitwidth // dtype.dtype.bitwidth)
    return result(vector, dtype), lambda c, b, s, args: b.bitcast(args[0], c.get_value_type(result))


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Lowering:
    """Converts each lane's value to another type. Integers widen as unsigned; floats truncate."""
    source, target = vector.dtype, dtype.dtype
    result = VectorType(target, vector.lanes)
    if isinstance(source, types.Float):
        name = "fptosi"
    elif isinstance(target, types.Float):
        name = "sitofp"
    else:
        name = "zext" if target.bitwidth > source.bitwidth else "trunc"

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, name)(args[0], context.get_value_type(result))

    return result(vector, dtype), lower


@intrinsic
def swap_float16(_: Any, vector: Any) -> Lowering:
    """Converts float16 bit patterns in uint16 lanes to float32, or float32 back to them."""
    widen = vector.dtype == types.uint16
    result = VectorType(types.float32 if widen else types.uint16, vector.lanes)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves, target = ir.VectorType(ir.HalfType(), vector.lanes), context.get_value_type(result)
        if widen:
            return builder.fpext(builder.bitcast(args[0], halves), target)
        return builder.bitcast(builder.fptrunc(args[0], halves), target)

    return result(vector), lower


def _define(symbol: Callable[..., Any], on_integers: str, on_floats: str = "") -> None:
    """Defines an operator between a vector and either a second vector or a scalar."""
    type_callable(symbol)(lambda _: lambda a, b: a if isinstance(a, VectorType) else None)

    @lower_builtin(symbol, VectorType, types.Any)
    def _(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, other = signature.args
        a, b = args[0], _broadcast(context, builder, args[1], other, vector)
        if isinstance(vector.dtype, types.Integer):
            return getattr(builder, on_integers)(a, b)
        return getattr(builder, on_floats)(a, b, flags=("contract",))


_define(operator.add, "add", "fadd")
_define(operator.sub, "sub", "fsub")
_define(operator.mul, "mul", "fmul")
_define(operator.truediv, "sdiv", "fdiv")
_define(operator.and_, "and_")
_define(operator.xor, "xor")
_define(operator.or_, "or_")
_define(operator.lshift, "shl")
_define(operator.rshift, "lshr")


def _larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


@intrinsic
def maximum(_: Any, vector: Any, floor: Any) -> Lowering:
    """Returns the larger of each float lane and the scalar `floor`. NaN lanes stay NaN."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _larger(builder, args[0], _broadcast(context, builder, args[1], floor, vector))

    return vector(vector, floor), lower


def _reduction(combine: Callable[..., ir.Value]) -> Any:
    @intrinsic
    def function(_: Any, vector: Any) -> Lowering:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            x = args[0]
            while half := x.type.count // 2:
                low, high = (shuffle(builder, x, x, range(i, i + half)) for i in (0, half))
                x = combine(builder, low, high)
            return builder.extract_element(x, I32(0))

        return vector.dtype(vector), lower

    return function


max_lane = _reduction(_larger)
sum_lanes = _reduction(ir.IRBuilder.fadd)


@intrinsic
def interleave(_: Any, a: Any, b: Any) -> Lowering:
    """Alternates the lanes of `a` and `b` within every 16 bytes: the low halves, then the high."""
    span = 128 // a.dtype.bitwidth

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        low = [i // span * span + i % span // 2 + i % 2 * a.lanes for i in range(a.lanes)]
        parts = [
            shuffle(builder, args[0], args[1], [i + skip for i in low]) for skip in (0, span // 2)
        ]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(a, 2)(a, a), lower


@intrinsic
def concat(_: Any, a: Any, b: Any) -> Lowering:
    result = VectorType(a.dtype, 2 * a.lanes)
    return result(a, a), lambda c, builder, s, args: shuffle(
        builder, args[0], args[1], range(result.lanes)
    )


@intrinsic
def halves(_: Any, vector: Any) -> Lowering:
    half = VectorType(vector.dtype, vector.lanes // 2)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = [
            shuffle(builder, args[0], args[0], range(i, i + half.lanes)) for i in (0, half.lanes)
        ]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(half, 2)(vector), lower
