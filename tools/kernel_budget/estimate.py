"""A launch's time on an H100 SXM. It is an estimate, and no GPU has checked it.

A launch pays a gap, then the *lead*: the serial cycles of its slowest block, counting one trip of a
loop that streams. Then it pays for whichever limit is tightest: the rest of the blocks' serial
cycles, DRAM, the L2 cache, or a pipe of the schedulers. The pipes work while the lead computes, but
no byte is taken to move during it, which overstates the time.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from kernel_budget.cycles import Route, pipe_cycles, serial_cycles
from kernel_budget.machine_code import MachineCode
from tq_kernels.gpu.tuning import shared_bytes

MULTIPROCESSORS = 132
CYCLES_PER_US = 1755
DRAM_BYTES_PER_US = 3.0e6
L2_BYTES_PER_US = 5.5e6
PORT_BYTES_PER_CYCLE = 64
"""What one multiprocessor can draw from the L2 cache."""
PIPE_EFFICIENCY = 0.8
LAUNCH_GAP_US = 1.0
"""Between two kernels of a CUDA graph."""
FLASH_ATTENTION_FIXED_US = 5.0
"""The rival is modelled as this plus its bytes at the full rate of DRAM."""

_SCHEDULERS = 4
_REGISTERS_PER_SCHEDULER = 16384


class Blocks(NamedTuple):
    """A `number` of blocks that take one route, and each move `nbytes` to or from the L2 cache."""

    number: int
    route: Route
    nbytes: float


class Workload(NamedTuple):
    blocks: list[Blocks]
    dram_bytes: float
    lead_trips: Mapping[str, int] = {}
    """The loops that stream, with their trips in the lead."""


class Estimate(NamedTuple):
    blocks: int
    serial_cycles: float
    dram_bytes: float
    l2_bytes: float
    limit: str
    microseconds: float


def resident_blocks(code: MachineCode, arch: int) -> int:
    """How many blocks a multiprocessor holds at once."""
    warps = _SCHEDULERS * (_REGISTERS_PER_SCHEDULER // (32 * 8 * math.ceil(code.registers / 8)))
    by_memory = shared_bytes(arch) // (code.shared_bytes + 1024)
    return min(min(warps, 64) // code.warps, by_memory, 32)


def estimate(code: MachineCode, workload: Workload) -> Estimate:
    kinds = [kind for kind in workload.blocks if kind.number]
    counts = [kind.number for kind in kinds]
    serial = [serial_cycles(code.body, kind.route) for kind in kinds]
    routes = [replace(route, trips={**route.trips, **workload.lead_trips}) for _, route, _ in kinds]
    leader = max(routes, key=lambda route: serial_cycles(code.body, route))
    lead = serial_cycles(code.body, leader)
    computing = serial_cycles(code.body, replace(leader, latencies={}, usual_latency=0))
    blocks, slots = sum(counts), MULTIPROCESSORS * resident_blocks(code, 90)
    mean = sum(count * cycles for count, cycles in zip(counts, serial, strict=True)) / blocks
    limits = {"latency": max(serial) - lead + (math.ceil(blocks / slots) - 1) * mean}

    # The busiest multiprocessor has this share of all the work.
    share = math.ceil(blocks / MULTIPROCESSORS) / blocks
    busy: defaultdict[str, float] = defaultdict(float)
    for count, route, _ in kinds:
        for pipe, cycles in pipe_cycles(code.body, route).items():
            busy[pipe] += count * code.warps * cycles
    for pipe, cycles in busy.items():
        limits[pipe] = share * cycles / _SCHEDULERS / PIPE_EFFICIENCY - computing
    l2_bytes = sum(kind.number * kind.nbytes for kind in kinds)
    limits["L2"] = max(
        l2_bytes / L2_BYTES_PER_US * CYCLES_PER_US,
        max(share * l2_bytes, *(kind.nbytes for kind in kinds)) / PORT_BYTES_PER_CYCLE,
    )
    limits["DRAM"] = workload.dram_bytes / DRAM_BYTES_PER_US * CYCLES_PER_US
    limit = max(limits, key=limits.__getitem__)
    microseconds = LAUNCH_GAP_US + (lead + limits[limit]) / CYCLES_PER_US
    return Estimate(blocks, max(serial), workload.dram_bytes, l2_bytes, limit, microseconds)
