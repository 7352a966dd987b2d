"""Runs compiled code on PyTorch's own OpenMP threads.

A second thread pool would compete with PyTorch's, whose threads spin between operations. A kernel
takes one *job*: nested named tuples of integers and floats, which it sees as a C structure.
"""

import ctypes
import functools
import hashlib
import itertools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tq_kernels import tables
from tq_kernels.cpu.simd import Lowering

_COUNTERS = 2
"""The atomic counters of `next_thread_index` and `next_task_index` precede the job in memory."""

runs_eagerly = torch.compiler.disable
"""Keeps `torch.compile` out of a function that puts tensors' addresses into a job.

A job's tensors are kept alive by that function's variables. Compiled, the function would free each
tensor after the last use of its variable, which comes before the kernel runs.
"""


@functools.cache
def _gomp_parallel() -> Any:
    """Returns `GOMP_parallel` from the OpenMP runtime that PyTorch's extension is linked to."""
    try:
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except AttributeError as error:
        raise RuntimeError(
            "TurboQuant's CPU kernels run on PyTorch's OpenMP threads, and this build of PyTorch "
            "has no GOMP_parallel. Use a Linux build of PyTorch, or a GPU."
        ) from error
    function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    function.restype = None
    return function


def _parallel(entry: int, job: Any, num_threads: int, flags: int) -> None:
    """Calls the function at the address `entry` on every thread, and waits for all of them."""
    _gomp_parallel()(entry, job, num_threads, flags)


def _dtype(cls: Any) -> np.dtype[Any]:
    if cls in (int, float):
        return np.dtype(np.int64 if cls is int else np.float64)
    return np.dtype(
        [(name, _dtype(field)) for name, field in cls.__annotations__.items()], align=True
    )


def _format(dtype: np.dtype[Any]) -> str:
    if dtype.names:
        return "".join(_format(dtype[name]) for name in dtype.names)
    return "d" if dtype.kind == "f" else "q"


def job_type(cls: type) -> types.Record:
    """Returns the numba record type that has the fields of the named tuple `cls`."""
    return numba.from_dtype(_dtype(cls))


def _source_digest() -> str:
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *here.parent.glob("*.py")])
    constants = tables.LEVELS.tobytes() + tables.TARGET_RMS.tobytes()
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + constants).hexdigest()[:16]


class ParallelKernel:
    """Runs `entry(address)` on every thread, and compiles it on first use."""

    def __init__(self, entry: Callable[[Any], None], job: type) -> None:
        self._entry = entry
        self._struct = struct.Struct(f"{8 * _COUNTERS}x{_format(_dtype(job))}")
        self._buffer = ctypes.c_int64 * (self._struct.size // 8)

    @functools.cached_property
    def _compiled(self) -> Any:
        # numba names its cache file after the function, and watches only that function's own file.
        self._entry.__qualname__ += f"_{_source_digest()}"
        return numba.cfunc(types.void(types.voidptr), cache=True, error_model="numpy")(self._entry)

    def __call__(self, job: tuple[tuple[Any, ...], ...], num_threads: int) -> None:
        memory = self._buffer()
        self._struct.pack_into(memory, 0, *itertools.chain(*job))
        _parallel(self._compiled.address, memory, num_threads, 0)


@intrinsic
def job_at(_: Any, address: Any, kind: Any) -> Lowering:
    """Returns the job at the address that an entry receives. `kind` comes from `job_type`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = builder.gep(args[0], [ir.IntType(64)(8 * _COUNTERS)])
        return builder.bitcast(start, context.get_value_type(signature.return_type))

    return kind.instance_type(address, kind), lower


def _counter(index: int) -> Any:
    @intrinsic
    def increment(_: Any, job: Any) -> Lowering:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            word = ir.IntType(64)
            counter = builder.gep(
                builder.bitcast(args[0], word.as_pointer()), [word(index - _COUNTERS)]
            )
            return builder.atomic_rmw("add", counter, word(1), "monotonic")

        return types.int64(job), lower

    return increment


next_thread_index = _counter(0)
"""Numbers the threads from zero. Each thread calls it once."""

next_task_index = _counter(1)
"""Claims the next task that no thread has taken, and returns its index."""
