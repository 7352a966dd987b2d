"""Runs TurboQuant's Triton kernels on the PTX emulator, and vLLM's in Triton's interpreter.

The interpreter needs no compilation, which saves minutes on vLLM's many small kernels. The variable
TRITON_INTERPRET would apply it to every kernel, so it is entered for each of vLLM's launches.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from cuda_path import graphs
from cuda_path.patching import replace
from emulated_gpu import emulated_kernels
from tq_kernels.gpu import launch

_emulation = contextlib.ExitStack()
"""Stays open for the life of the process."""


@functools.cache
def _interpretable(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()


def _call_device_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpretable(function.fn)(*args, **kwargs)


def _bind_to_tensor(function: Any, instance: Any, owner: Any = None) -> Any:
    """Some device functions are also methods of Triton's tensors, as in `x.sum()`."""
    return functools.partial(function, instance) if isinstance(instance, core.tensor) else function


@contextlib.contextmanager
def _interpreted_language() -> Iterator[None]:
    """Make `triton.language` and all device functions interpreted, and restore them afterwards."""
    # Triton patches the language modules that it finds among a function's globals: `tl` and `core`.
    patches = interpreter._patch_lang(_call_device_function)
    try:
        with (
            mock.patch.object(JITFunction, "__call__", _call_device_function),
            mock.patch.object(JITFunction, "__get__", _bind_to_tensor, create=True),
        ):
            yield
    finally:
        patches.restore()


def _interpret(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # A GPU overflows silently, and vLLM's warm-up runs on whatever its dummy blocks hold.
    with _interpreted_language(), np.errstate(all="ignore"):
        function = _interpretable(kernel.fn)
        interpreter.GridExecutor(function, kernel.arg_names, grid)(*args, **kwargs)


def _interpret_foreign_kernels() -> None:
    compile_and_run = JITFunction.run

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if kernel.fn.__module__.startswith("tq_"):
            return compile_and_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        if warmup:
            return None
        if callable(grid):
            # As for a compiled kernel, the grid is computed once and from the caller's arguments.
            defaults = {param.name: param.default for param in kernel.params}
            grid = grid(defaults | dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
        graphs.submit(functools.partial(_interpret, kernel, tuple(grid), args, kwargs))
        return None

    replace(JITFunction, run=run)


def _widen(handle: Any) -> Any:
    """The interpreter keeps bfloat16 as 16-bit integers. This gives those as float32."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    floats = torch.tensor(handle.data).view(torch.bfloat16).float()
    return interpreter.TensorHandle(floats.numpy(), tl.float32)


def _round_to_bfloat16(handle: Any) -> Any:
    bits = torch.tensor(handle.data).bfloat16().view(torch.uint16)
    return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)


def _teach_interpreter_bfloat16() -> None:
    """It truncates where a GPU rounds to nearest, and does arithmetic on the bits as integers."""
    builder_class = interpreter.InterpreterBuilder
    usual_cast, usual_binary = builder_class.cast_impl, builder_class.binary_op

    def cast(builder: Any, source: Any, target: Any) -> Any:
        if target.scalar == tl.bfloat16:
            return _round_to_bfloat16(_widen(source))
        return usual_cast(builder, _widen(source), target)

    def binary(builder: Any, left: Any, right: Any, operation: Any) -> Any:
        result = usual_binary(builder, _widen(left), _widen(right), operation)
        is_comparison = result.data.dtype == bool
        if left.dtype.scalar == tl.bfloat16 and not is_comparison:
            return _round_to_bfloat16(result)
        return result

    replace(builder_class, cast_impl=cast, binary_op=binary)


def _emulate_our_kernels() -> None:
    # Races are not checked, because many thread blocks write to vLLM's null block on purpose.
    _emulation.enter_context(emulated_kernels(arch=90, check_races=False))
    emulate = launch.run

    def run(launches: list[Any], device: torch.device) -> None:
        graphs.submit(functools.partial(emulate, list(launches), device))

    replace(launch, run=run)


def install() -> None:
    _emulate_our_kernels()
    _interpret_foreign_kernels()
    _teach_interpreter_bfloat16()
