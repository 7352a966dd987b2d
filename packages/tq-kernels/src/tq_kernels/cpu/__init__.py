"""Provides vectorised, threaded CPU kernels, which numba compiles on first use and caches."""

from tq_kernels.cpu.attention import attend
from tq_kernels.cpu.encode import store
from tq_kernels.reference import read

__all__ = ["attend", "read", "store"]
