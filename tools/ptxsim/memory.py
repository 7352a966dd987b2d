"""Emulates global and shared memory, recording for each byte who last used it and when.

Blocks run one after another and their threads in lockstep, so a race never shows in the result.
It is found from the records instead: two accesses to a byte, one of them a write, must be by one
thread or have a barrier between them. Threads of a block may write the same value together, and a
warp, which issues in order, may overwrite what its own lanes have read.
"""

import ctypes
import itertools
import mmap
from collections.abc import Callable, Iterable
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]

SHARED_BASE = 1024
_MAP_NORESERVE = 0x4000
_MAX_AXES = 6

NOW, BLOCK_START, BARRIER, WARP_BARRIER, PROXY_FENCE = range(5)
"""These index a clock, which holds the time and when each kind of event last happened."""

READ, ASYNC_READ, WRITE, END_COPY, BEGIN_COPY = range(5)
"""These are the kinds of access. Comparisons rely on their order."""

_RECORD_FIELDS = 8
_IN_FLIGHT, _COPIED, _WRITTEN, _WRITER, _WRITERS, _FIRST_READ, _READ, _READERS = range(8)
_FAULTS = (
    "",
    "access outside the tensors or the shared allocation",
    "misaligned access",
    "access to the target of a cp.async that has not been waited for",
    "race with another block",
    "race: read of what another warp wrote, with no barrier between",
    "race: read of what another lane wrote, with no barrier between",
    "race: write over what another warp read, with no barrier between",
    "race: different values written with no barrier between",
    "wgmma reads an ordinary store with no fence.proxy.async between",
)


class Fault(Exception):
    """Reports that the kernel did something whose result on a GPU is undefined."""


@numba.njit(cache=True)
def _use(record: Array, changes: bool, thread: int, kind: int, clock: Array) -> int:
    """Checks and records one access to one byte. Returns an index into `_FAULTS`."""
    warp, written = 1 << thread // 32, record[_WRITTEN]
    if record[_IN_FLIGHT] and kind <= WRITE:
        return 3
    if 0 < written < clock[BLOCK_START]:
        return 4
    fresh = written >= clock[BARRIER]
    if kind <= ASYNC_READ:
        if fresh and not record[_WRITERS] & warp:
            return 5
        if written >= clock[WARP_BARRIER] and 0 <= record[_WRITER] != thread:
            return 6
        if kind == ASYNC_READ and written >= clock[PROXY_FENCE] and not record[_COPIED]:
            return 9
        record[_READERS] = warp | (record[_READERS] if record[_READ] >= clock[BARRIER] else 0)
        record[_READ] = clock[NOW]
        if not record[_FIRST_READ]:
            record[_FIRST_READ] = clock[NOW]
        return 0
    if 0 < record[_FIRST_READ] < clock[BLOCK_START]:
        return 4
    if record[_READ] >= clock[BARRIER] and record[_READERS] & ~warp:
        return 7
    record[_IN_FLIGHT] = kind == BEGIN_COPY
    if kind == BEGIN_COPY:
        return 8 if fresh and record[_WRITERS] & ~warp else 0
    other_writer = written >= clock[WARP_BARRIER] and record[_WRITER] != thread
    if changes and (other_writer or (fresh and record[_WRITERS] & ~warp)):
        return 8
    together = fresh and not changes
    record[_WRITER] = -1 if together and other_writer else thread
    record[_WRITERS] = warp | (record[_WRITERS] if together else 0)
    record[_WRITTEN], record[_COPIED] = clock[NOW], kind == END_COPY
    return 0


@numba.njit(cache=True)
def _is_element(views: Array, byte: int) -> bool:
    """Tests whether a storage's byte belongs to one of its `views`, from `_describe_view`."""
    for view in views:
        rest = byte - view[0]
        if rest < 0:
            continue
        for axis in range(1, len(view) - 1, 2):
            size, stride = view[axis], view[axis + 1]
            rest -= min(rest // stride, size - 1) * stride
        if rest < view[-1]:
            return True
    return False


@numba.njit(cache=True)
def _access(
    content: Array,
    records: Array,
    views: Array,
    offsets: Array,
    base: int,
    threads: Array,
    data: Array,
    kind: int,
    clock: Array,
) -> tuple[int, int]:
    size = data.shape[1]
    for i, first in enumerate(offsets):
        if not _is_element(views, first) or not _is_element(views, first + size - 1):
            return 1, i
        if (base + first) % size:
            return 2, i
        for j in range(size):
            if len(records):
                changes = content[first + j] != data[i, j]
                fault = _use(records[first + j], changes, threads[i], kind, clock)
                if fault:
                    return fault, i
            if kind <= ASYNC_READ:
                data[i, j] = content[first + j]
            elif kind != BEGIN_COPY:
                content[first + j] = data[i, j]
    return 0, 0


class Region:
    """Holds one allocation, of which only the bytes of its `views` may be used."""

    def __init__(
        self, base: int, content: Array, views: Array, clock: Array, check_races: bool = True
    ) -> None:
        self.base, self.content, self.views, self.clock = base, content, views, clock
        self.records = np.empty((0, _RECORD_FIELDS), np.int32)
        if check_races:
            # The mapping is lazy, so a sparse view of many gigabytes costs only what is touched.
            size = 4 * _RECORD_FIELDS * max(len(content), 1)
            zeros = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            self.records = np.frombuffer(zeros, np.int32).reshape(-1, _RECORD_FIELDS)

    def access(self, addresses: Array, threads: Array, data: Array, kind: int) -> Array:
        """Reads into or writes from `data`, which is uint8 `[threads, bytes]`, and returns it."""
        offsets, memory = addresses - self.base, (self.content, self.records, self.views)
        fault, i = _access(*memory, offsets, self.base, threads, data, kind, self.clock)
        if fault:
            raise Fault(f"{_FAULTS[fault]} (thread {threads[i]}, byte {offsets[i]})")
        return data


def shared_memory(size: int, clock: Array) -> Region:
    """Returns a block's shared memory, filled with NaNs so that uninitialised reads show."""
    return Region(SHARED_BASE, np.full(size, 0xFF, np.uint8), np.array([[0, size]]), clock)


def _describe_view(tensor: torch.Tensor) -> list[int]:
    """Returns the first byte, each axis's size and byte stride (widest first), and item size."""
    axes = [
        (size, stride * tensor.itemsize)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        if size > 1 and stride
    ]
    axes.sort(key=lambda axis: -axis[1])
    axes += [(1, 1)] * (_MAX_AXES - len(axes))
    first = int(tensor.storage_offset()) * tensor.itemsize
    return [first, *itertools.chain(*axes), tensor.itemsize]


class GlobalMemory:
    """Exposes some CPU tensors at their real addresses. Gaps in a view are out of bounds.

    `on_use` is told the address range of each allocation that is used, and if it is written.
    """

    def __init__(
        self,
        tensors: Iterable[torch.Tensor],
        clock: Array,
        check_races: bool,
        on_use: Callable[[tuple[int, int], bool], None],
    ) -> None:
        self._on_use = on_use
        by_storage: dict[int, list[torch.Tensor]] = {}
        for tensor in tensors:
            if tensor.numel():
                by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
        self.bases, self.regions = np.array(sorted(by_storage)), []
        for base, views in sorted(by_storage.items()):
            size = max(view.untyped_storage().nbytes() for view in views)
            content = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(base))
            described = np.array([_describe_view(view) for view in views])
            self.regions.append(Region(base, content, described, clock, check_races))

    def access(self, addresses: Array, threads: Array, data: Array, kind: int) -> Array:
        """The threads of one instruction may reach into different allocations."""
        if not len(addresses):
            return data
        owners = self.bases.searchsorted(addresses, "right") - 1
        if (owners == owners[0]).all():
            return self._use(owners[0], kind).access(addresses, threads, data, kind)
        for owner in np.unique(owners):
            own = owners == owner
            data[own] = self._use(owner, kind).access(addresses[own], threads[own], data[own], kind)
        return data

    def _use(self, index: int, kind: int) -> Region:
        region = self.regions[index]
        self._on_use((region.base, region.base + len(region.content)), kind >= WRITE)
        return region
