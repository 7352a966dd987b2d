"""Converts packed codes to 16-bit floating-point levels, in registers.

`prmt` picks four bytes out of eight by the four low nibbles of a selector, which makes it a table
look-up. A nibble's top bit asks for the byte's sign instead, and that is zero for 7-bit entries.
So a 16-entry table takes two look-ups and an OR.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tq_core import Segment
from tq_kernels.layout import FIELDS, LEVEL_BIAS, num_parts, num_planes


def _table(bits: int) -> tuple[int, ...]:
    """Returns the biased levels as bytes, in four 32-bit words."""
    entries = bytes(level + LEVEL_BIAS for level in Segment(1, bits).levels).ljust(16, b"\0")
    return tuple(int.from_bytes(entries[i : i + 4], "little") for i in range(0, 16, 4))


class _Float16Kind(NamedTuple):
    """Says how a 7-bit byte becomes a 16-bit float without a conversion instruction."""

    name: str
    exponent: int
    """With this high byte, the number equals a power of two plus its low byte."""
    one: int


_BFLOAT16 = _Float16Kind("bf16", exponent=0x43, one=0x3F80)
_FLOAT16 = _Float16Kind("f16", exponent=0x64, one=0x3C00)


def _ptx(bits: int, part: int, kind: _Float16Kind) -> str:
    """Returns PTX that decodes one part of four byte columns to four levels.

    The inputs are `$2` onwards, one register for each plane. The outputs are `$0` and `$1`.

    The two parts of a pair repeat most lines, and the assembler computes those once.
    """
    table = _table(bits)
    # A zero that the assembler cannot foresee stops it from reloading a constant for every prmt.
    lines = ["mov.u32 zero, %lanemask_lt", "shr.u32 zero, zero, 31", "mov.b32 pair, 0"]
    for plane, shift, mask in FIELDS[bits][part // 2]:
        lines += [
            f"shr.u32 t, ${2 + plane}, {shift}",
            f"and.b32 t, t, {mask * 0x01010101:#x}",
            "or.b32 pair, pair, t",
        ]
    lines += [f"xor.b32 low, zero, {table[0]:#x}", f"xor.b32 high, zero, {table[2]:#x}"]
    minus_bias = 0x8000 | kind.exponent << 8 | LEVEL_BIAS
    lines += [
        "xor.b32 flipped, pair, 0x88888888",
        f"xor.b32 exponent, zero, {kind.exponent * 0x01010101:#x}",
        f"mov.b32 one, {kind.one * 0x10001:#x}",
        f"mov.b32 bias, {minus_bias * 0x10001:#x}",
    ]
    for half in range(2):
        lines += [f"shr.u32 t, pair, {16 * half}", f"prmt.b32 found, low, {table[1]:#x}, t"]
        if bits == 4:
            lines += [
                f"shr.u32 t, flipped, {16 * half}",
                f"prmt.b32 t, high, {table[3]:#x}, t",
                "or.b32 found, found, t",
            ]
        lines += [
            f"prmt.b32 t, found, exponent, {0x4240 + 0x0101 * (part % 2):#x}",
            f"fma.rn.{kind.name}x2 result{half}, t, one, bias",
        ]
    lines += ["mov.b32 $0, result0", "mov.b32 $1, result1"]
    registers = "zero, pair, flipped, low, high, exponent, one, bias, found, t, result0, result1"
    return f"{{ .reg .b32 {registers}; {'; '.join(lines)}; }}"


_ALL_BITS = range(1, max(FIELDS) + 1)

_BIAS = tl.constexpr(LEVEL_BIAS)

# These tables are indexed by bits - 1. As constexprs they take part in Triton's cache key.
_PTX = tl.constexpr(
    tuple(
        tuple((_ptx(b, p, _BFLOAT16), _ptx(b, p, _FLOAT16)) for p in range(num_parts(b)))
        for b in _ALL_BITS
    )
)
_FIELDS = tl.constexpr(tuple(tuple(tuple(map(tuple, f)) for f in FIELDS[b]) for b in _ALL_BITS))
_PLANES = tl.constexpr(tuple(num_planes(b) for b in _ALL_BITS))
_TABLES = tl.constexpr(tuple(_table(b) for b in _ALL_BITS))


@triton.constexpr_function
def parts_of(bits: int) -> int:
    return len(_PTX.value[bits - 1])


@triton.constexpr_function
def planes_of(bits: int) -> int:
    return _PLANES.value[bits - 1]


@triton.constexpr_function
def shift_of(bits: int, pair: int, plane: int) -> int:
    """Returns the shift of a pair's field in `plane`, or zero if it has none there."""
    for field_plane, shift, _ in _FIELDS.value[bits - 1][pair]:
        if field_plane == plane:
            return shift
    return 0


@triton.constexpr_function
def mask_of(bits: int, pair: int, plane: int) -> int:
    """Returns the mask of a pair's field in `plane`, or zero if it has none there."""
    for field_plane, _, mask in _FIELDS.value[bits - 1][pair]:
        if field_plane == plane:
            return mask
    return 0


@triton.constexpr_function
def _word_of(bits: int, word: int) -> int:
    return _TABLES.value[bits - 1][word]


@triton.constexpr_function
def _ptx_of(bits: int, part: int, dtype: tl.dtype) -> str:
    in_bfloat16, in_float16 = _PTX.value[bits - 1][part]
    return in_float16 if dtype.is_fp16() else in_bfloat16


@triton.constexpr_function
def _constraints_of(bits: int) -> str:
    return "=r,=r" + ",r" * _PLANES.value[bits - 1]


@triton.jit
def levels(
    planes: tl.tuple, BITS: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr
) -> tl.tuple:
    """Returns each part's levels as bfloat16 or float16, given one uint8 tensor for each plane."""
    parts = ()
    for part in tl.static_range(parts_of(BITS)):
        parts += (_part_levels(planes, BITS, part, DTYPE, PTX),)
    return parts


@triton.jit
def _part_levels(
    planes: tl.tuple, BITS: tl.constexpr, PART: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    if PTX:
        found = tl.inline_asm_elementwise(
            _ptx_of(BITS, PART, DTYPE),
            _constraints_of(BITS),
            planes,
            DTYPE.value,
            is_pure=True,
            pack=4,
        )
    else:
        pair = tl.zeros(planes[0].shape, tl.int32)
        for plane in tl.static_range(planes_of(BITS)):
            shifted = planes[plane].to(tl.int32) >> shift_of(BITS, PART // 2, plane)
            pair |= shifted & mask_of(BITS, PART // 2, plane)
        codes = (pair >> (PART % 2 * 4)) & 15
        low = tl.where((codes & 4) == 0, _word_of(BITS, 0), _word_of(BITS, 1))
        high = tl.where((codes & 4) == 0, _word_of(BITS, 2), _word_of(BITS, 3))
        level = (tl.where(codes < 8, low, high) >> (codes & 3) * 8 & 0xFF) - _BIAS
        found = level.to(tl.float32).to(DTYPE)
    return found
