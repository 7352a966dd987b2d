"""Stand-ins for the CUDA driver: its library, and the virtual memory under the KV cache."""

import ctypes
import mmap
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

from cuda_path.patching import do_nothing

_LINKED_FUNCTIONS = (
    "cuCtxGetCurrent",
    "cuCtxSetCurrent",
    "cuDeviceGetAttribute",
    "cuDevicePrimaryCtxRetain",
    "cuDriverGetVersion",
    "cuGetErrorString",
    "cuGetProcAddress_v2",
    "cuInit",
    "cuMemAddressFree",
    "cuMemAddressReserve",
    "cuMemCreate",
    "cuMemGetAllocationGranularity",
    "cuMemMap",
    "cuMemRelease",
    "cuMemSetAccess",
    "cuMemUnmap",
    "cuPointerGetAttribute",
    "cuTensorMapEncodeTiled",
)
_CUDA_ERROR_NO_DEVICE = 100

_GRANULE_BYTES = 2 << 20
_PROT_NONE, _MAP_FIXED, _MAP_NORESERVE = 0, 0x10, 0x4000

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def _map_zeros(address: int | None, size: int, protection: int) -> int:
    """Map fresh pages over those at `address`, or with None wherever there is room."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    if address is not None:
        flags |= _MAP_FIXED
    mapped = _libc.mmap(address, size, protection, flags, -1, 0)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), f"cannot map {size} bytes")
    return mapped


class VirtualMemory:
    """vLLM's `VmmDriver`, on host memory.

    Reserved addresses are inaccessible until they are mapped. A kernel that touches a block which
    vLLM has not committed therefore crashes the process, as it would fault on a GPU.
    """

    ensure_context = set_access = release = unusable_runtime_reason = staticmethod(do_nothing)

    def __init__(self) -> None:
        self.mapped_bytes = 0

    def granularity(self, *_: Any) -> int:
        return _GRANULE_BYTES

    def reserve(self, size: int) -> int:
        return _map_zeros(None, size, _PROT_NONE)

    def free_reserved(self, address: int, size: int) -> None:
        _libc.munmap(address, size)

    def create(self, *_: Any) -> int:
        """Host pages come into being when they are mapped, so the handle means nothing."""
        return 0

    def map(self, address: int, size: int, handle: int) -> None:
        _map_zeros(address, size, mmap.PROT_READ | mmap.PROT_WRITE)
        self.mapped_bytes += size

    def unmap(self, address: int, size: int) -> None:
        _map_zeros(address, size, _PROT_NONE)
        self.mapped_bytes -= size

    def uint8_tensor(self, address: int, size: int, device_index: int) -> torch.Tensor:
        return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)


virtual_memory = VirtualMemory()


def install() -> None:
    """Load a `libcuda.so.1` that reports no device. This needs a C compiler.

    vLLM's extension modules link against that library. Its CUDA platform imports them, and they
    declare the operators that `cuda_kernels` implements.
    """
    source = "\n".join(
        f"int {name}(void) {{ return {_CUDA_ERROR_NO_DEVICE}; }}" for name in _LINKED_FUNCTIONS
    )
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder) / "libcuda.so.1")
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
