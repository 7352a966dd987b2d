"""Vectorised, threaded CPU kernels, compiled by numba on first use and cached on disk."""

from tq_kernels.cpu.attention import attend
from tq_kernels.cpu.encode import store
from tq_kernels.twin import read

__all__ = ["attend", "read", "store"]
