"""Provides a Triton driver that runs kernels on the emulator instead of a GPU."""

import contextlib
import functools
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from ptxsim.machine import Machine
from ptxsim.overlap import LaunchOverlap

_SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def _flatten(types: Iterable[Any], arguments: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for type_, argument in zip(types, arguments, strict=True):
        if isinstance(type_, tuple):
            yield from _flatten(type_, argument)
        elif type_ != "constexpr":
            yield type_, argument


def _bits(type_: str, argument: Any) -> int:
    if type_.startswith("*"):
        return argument.data_ptr()
    if type_ == "fp32":
        return int.from_bytes(struct.pack("<f", argument), "little")
    return argument % 2**64


class Driver:
    """Compiles for `sm_<arch>`, and runs each launch before it returns.

    `edit` may change a kernel's PTX, given its name and text, before each launch. `indirect` lists
    the tensors that a kernel may reach through addresses in memory, besides its arguments.
    Without `check_races`, global memory is checked for bounds and alignment only.
    """

    def __init__(self, arch: int, check_races: bool = True) -> None:
        self.arch, self.check_races, self.utils = arch, check_races, self
        self.indirect: Sequence[torch.Tensor] = ()
        self.edit: Callable[[str, str], str] = lambda name, ptx: ptx
        self.machines: dict[str, Machine] = {}
        self.overlap = LaunchOverlap()
        self.launches, self.seconds = 0, 0.0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> "Driver":
        """Triton keeps loaded kernels by device, so each driver must be a device of its own."""
        return self

    def get_current_stream(self, device: Any) -> None:
        return None

    def get_device_properties(self, device: Any) -> dict[str, int]:
        return {"max_shared_mem": 1024 * _SHARED_KIB[self.arch]}

    def load_binary(self, *_: Any) -> tuple[None, None, int, int, int]:
        return None, None, 0, 0, 1024

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        text = Path(get_cache_manager(metadata.hash).get_file(f"{source.name}.ptx")).read_text()

        def launch(*arguments: Any) -> None:
            start, ptx = time.process_time(), self.edit(source.name, text)
            if ptx not in self.machines:
                self.machines[ptx] = Machine(ptx, 32 * metadata.num_warps, metadata.shared)
            flat = list(_flatten(source.signature.values(), arguments[9:]))
            tensors = [x for _, x in flat if isinstance(x, torch.Tensor)]
            scratch_pointers = [0, 0]
            parameters = [_bits(*pair) for pair in flat] + scratch_pointers
            self.overlap.begin_launch(is_dependent=metadata.launch_pdl)
            self.machines[ptx].launch(
                arguments[:3],
                parameters,
                [*tensors, *self.indirect],
                self.check_races,
                self.overlap,
            )
            self.launches += 1
            self.seconds += time.process_time() - start

        return launch


_driver = functools.cache(Driver)
"""Drivers are kept, so that each kernel is loaded and decoded once."""


@contextlib.contextmanager
def emulating(arch: int, check_races: bool = True) -> Iterator[Driver]:
    """Makes Triton kernels compile for `sm_<arch>` and run on CPU tensors, within the context."""
    driver = _driver(arch, check_races)
    previous_edit = driver.edit
    triton.runtime.driver.set_active(driver)
    try:
        yield driver
    finally:
        driver.edit = previous_edit
        triton.runtime.driver.set_active(None)
