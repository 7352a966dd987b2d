"""Implements the operations on register tiles that several kernels share."""

import triton
import triton.language as tl

from tq_kernels.gpu.memory import LOG2_E

_FLOAT16_MAX = tl.constexpr(65504.0)


@triton.jit
def pin_in_registers(x: tl.tensor) -> tl.tensor:
    """Returns `x` unchanged, but forces it to stay in registers up to this point.

    Triton otherwise sends a product's operand to shared memory as soon as it is loaded, and the
    loads that follow cannot start until it has arrived.
    """
    PACK: tl.constexpr = 32 // x.dtype.primitive_bitwidth
    return tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=PACK
    )


@triton.jit
def to_bfloat16(x: tl.tensor, PINNED: tl.constexpr) -> tl.tensor:
    """Rounds float32 two at a time, which is several times faster than Triton's conversion."""
    asm: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return tl.inline_asm_elementwise(asm, "=r,r,r", [x], tl.bfloat16, is_pure=not PINNED, pack=2)


@triton.jit
def split_bfloat16(x: tl.tensor, PINNED: tl.constexpr = False) -> tl.tuple:
    """Returns one or two bfloat16 tensors whose sum equals `x` to 16 bits of precision."""
    if x.dtype.is_bf16():
        terms = (x,)
    else:
        high = to_bfloat16(x.to(tl.float32), PINNED)
        terms = (high, to_bfloat16(x.to(tl.float32) - high.to(tl.float32), PINNED))
    return terms


@triton.jit
def precise_dot(a: tl.tuple, b: tl.tuple, acc: tl.tensor) -> tl.tensor:
    """Returns `acc + a @ b`, on tensor cores, for operands from `split_bfloat16`."""
    if len(a) > 1:
        acc = tl.dot(a[1], b[0], acc)
    if len(b) > 1:
        acc = tl.dot(a[0], b[1], acc)
    return tl.dot(a[0], b[0], acc)


@triton.jit
def contain_nans(vectors: tl.tensor, lse: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Converts `vectors` to bfloat16. A non-finite row becomes zeros, and its `lse` a NaN.

    The merge multiplies other sequences' vectors by zero, so only the lse may carry a NaN to it.
    """
    is_finite = tl.sum(tl.abs(vectors), 1) < 3e38
    vectors = tl.where(is_finite[:, None], vectors, 0).to(tl.bfloat16)
    return vectors, tl.where(is_finite, lse, float("nan"))


@triton.jit
def softmax_step(
    scores: tl.tensor, row_max: tl.tensor, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Runs one step of the online softmax (Milakov and Gimelshein, 2018) along `AXIS`.

    Returns the tokens' weights, the factor for all earlier sums, and the new maximum.
    """
    new_max = tl.maximum(row_max, tl.max(scores, AXIS))
    return tl.exp2(scores - tl.expand_dims(new_max, AXIS)), tl.exp2(row_max - new_max), new_max


@triton.jit
def saturating_cast(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Casts with clamping, since quantization error can push a float16 past its maximum."""
    if DTYPE.is_fp16():
        x = tl.clamp(x, -_FLOAT16_MAX, _FLOAT16_MAX, tl.PropagateNan.ALL)
    return x.to(DTYPE)


@triton.constexpr_function
def _log2(count: int) -> int:
    return count.bit_length() - 1


@triton.jit
def split_interleaved(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Returns `x[:, i::COUNT]` for each `i`. `COUNT` must be a power of two."""
    parts = (x,)
    for _ in tl.static_range(_log2(COUNT)):
        halves = [tl.split(part.reshape(part.shape[0], part.shape[1] // 2, 2)) for part in parts]
        parts = [half[0] for half in halves] + [half[1] for half in halves]
    return parts


@triton.jit
def join_interleaved(parts: tl.tuple) -> tl.tensor:
    """Reverses `split_interleaved`."""
    for _ in tl.static_range(_log2(len(parts))):
        joined = ()
        for i in tl.static_range(len(parts) // 2):
            joined += (tl.join(parts[i], parts[i + len(parts) // 2]),)
        parts = joined
    return parts[0].reshape(parts[0].shape[0], parts[0].numel // parts[0].shape[0])


@triton.jit
def apply_soft_cap(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Returns `cap * tanh(scores / cap)`."""
    return cap - 2 * cap / (1 + tl.exp2(tl.minimum(scores * (2 * LOG2_E / cap), 60)))
