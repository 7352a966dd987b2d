"""What Triton's interpreter lacks for our kernels: inline PTX, and bfloat16 products and rounding.

The instructions follow the PTX manual's definitions. `gpu.device.lookup_is_right` checks the same
PTX on a real device at first use.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tq_kernels.gpu.device import Gpu

Array = NDArray[Any]


def widen(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def narrow(floats: Array) -> Array:
    return torch.tensor(floats).bfloat16().view(torch.uint16).numpy()


def prmt(a: Array, b: Array, selector: Array) -> Array:
    source = np.stack([a, b], -1).view(np.uint8)
    nibbles = selector[:, None] >> np.arange(0, 16, 4) & 15
    picked = np.take_along_axis(source, nibbles & 7, -1)
    return np.where(nibbles & 8, (picked >> 7) * 255, picked).view(np.uint32)[:, 0]


def fma_bf16x2(*operands: Array) -> Array:
    a, b, c = (widen(x.view(np.uint16)) for x in operands)
    return narrow(a * b + c).view(np.uint32)


INSTRUCTIONS: dict[str, Callable[..., Array]] = {
    "mov.b32": np.copy,
    "mov.u32": np.copy,
    "shr.u32": np.right_shift,
    "and.b32": np.bitwise_and,
    "or.b32": np.bitwise_or,
    "xor.b32": np.bitwise_xor,
    "prmt.b32": prmt,
    "fma.rn.bf16x2": fma_bf16x2,
}


def inline_asm(
    self: Any, asm: str, constraints: str, values: list[Any], types: Any, is_pure: bool, pack: int
) -> Any:
    # Which elements share a register is up to the compiler, so no order may be relied on.
    order = np.random.default_rng(0).permutation(values[0].data.size)
    threads, outputs = len(order) // pack, constraints.count("=")
    registers = {
        f"${outputs + i}": value.data.ravel()[order].view(np.uint32)
        for i, value in enumerate(values)
    }
    registers["%lanemask_lt"] = (2 ** (np.arange(threads) % 32) - 1).astype(np.uint32)
    for line in asm.strip("{}; ").split(";")[1:]:
        opcode, target, *sources = line.replace(",", " ").split()
        operands = [
            np.full(threads, int(name, 0), np.uint32) if name[0].isdigit() else registers[name]
            for name in sources
        ]
        registers[target] = INSTRUCTIONS[opcode](*operands)
    result = np.empty(len(order), np.uint16)
    result[order] = (
        np.stack([registers[f"${i}"] for i in range(outputs)], 1).view(np.uint16).ravel()
    )
    handle = TensorHandle(result.reshape(values[0].data.shape), tl.bfloat16)
    return SimpleNamespace(get_result=lambda index: handle)


@functools.cache
def start() -> Gpu:
    """Extend the interpreter (TRITON_INTERPRET=1), and give a small GPU to plan launches for."""
    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def as_floats(x: TensorHandle) -> TensorHandle:
        return TensorHandle(widen(x.data), tl.float32) if x.dtype.scalar == tl.bfloat16 else x

    def rounding_cast(self: Any, source: TensorHandle, target: Any) -> TensorHandle:
        if target.scalar == tl.bfloat16:
            return TensorHandle(narrow(source.data.astype(np.float32)), tl.bfloat16)
        return cast(self, as_floats(source), target)

    InterpreterBuilder.create_inline_asm = inline_asm
    InterpreterBuilder.cast_impl = rounding_cast
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(
        self, as_floats(a), as_floats(b), *rest
    )
    return Gpu(arch=90, multiprocessors=2, use_ptx=True)
