"""Estimates a launch's time on an H100 SXM. No GPU has checked the estimate.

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

from kernel_budget.cycles import CodePath, pipe_cycles, serial_cycles
from kernel_budget.machine_code import MachineCode
from tq_kernels.gpu.tuning import shared_bytes

MULTIPROCESSORS = 132
CYCLES_PER_US = 1755
DRAM_BYTES_PER_US = 3.0e6
L2_BYTES_PER_US = 5.5e6
PORT_BYTES_PER_CYCLE = 64
"""One multiprocessor can draw this much from the L2 cache."""
PIPE_EFFICIENCY = 0.8
LAUNCH_GAP_US = 1.0
"""This much time passes between two kernels of a CUDA graph."""
FLASH_ATTENTION_FIXED_US = 5.0
"""FlashAttention is modelled as taking this long, plus its bytes at the full rate of DRAM."""

_SCHEDULERS = 4
_REGISTERS_PER_SCHEDULER = 16384


class BlockGroup(NamedTuple):
    """Describes blocks that take the same path. Each moves `nbytes` to or from the L2 cache."""

    num_blocks: int
    code_path: CodePath
    nbytes: float


class LaunchWorkload(NamedTuple):
    """Describes what the blocks of one launch do, and the bytes that it moves through DRAM."""

    blocks: list[BlockGroup]
    dram_bytes: float
    lead_trips: Mapping[str, int] = {}
    """This maps each loop that streams to its number of trips in the lead."""


class LaunchEstimate(NamedTuple):
    blocks: int
    serial_cycles: float
    dram_bytes: float
    l2_bytes: float
    limit: str
    microseconds: float


def resident_blocks(code: MachineCode, arch: int) -> int:
    """Returns how many blocks a multiprocessor holds at once."""
    warps = _SCHEDULERS * (_REGISTERS_PER_SCHEDULER // (32 * 8 * math.ceil(code.registers / 8)))
    by_memory = shared_bytes(arch) // (code.shared_bytes + 1024)
    return min(min(warps, 64) // code.warps, by_memory, 32)


def estimate(code: MachineCode, workload: LaunchWorkload) -> LaunchEstimate:
    groups = [group for group in workload.blocks if group.num_blocks]
    counts = [group.num_blocks for group in groups]
    serial = [serial_cycles(code.body, group.code_path) for group in groups]
    code_paths = [
        replace(code_path, trips={**code_path.trips, **workload.lead_trips})
        for _, code_path, _ in groups
    ]
    leader = max(code_paths, key=lambda code_path: serial_cycles(code.body, code_path))
    lead = serial_cycles(code.body, leader)
    computing = serial_cycles(code.body, replace(leader, latencies={}, default_latency=0))
    blocks, slots = sum(counts), MULTIPROCESSORS * resident_blocks(code, 90)
    mean = sum(count * cycles for count, cycles in zip(counts, serial, strict=True)) / blocks
    limits = {"latency": max(serial) - lead + (math.ceil(blocks / slots) - 1) * mean}

    # The busiest multiprocessor has this share of all the work.
    share = math.ceil(blocks / MULTIPROCESSORS) / blocks
    busy: defaultdict[str, float] = defaultdict(float)
    for count, code_path, _ in groups:
        for pipe, cycles in pipe_cycles(code.body, code_path).items():
            busy[pipe] += count * code.warps * cycles
    for pipe, cycles in busy.items():
        limits[pipe] = share * cycles / _SCHEDULERS / PIPE_EFFICIENCY - computing
    l2_bytes = sum(group.num_blocks * group.nbytes for group in groups)
    limits["L2"] = max(
        l2_bytes / L2_BYTES_PER_US * CYCLES_PER_US,
        max(share * l2_bytes, *(group.nbytes for group in groups)) / PORT_BYTES_PER_CYCLE,
    )
    limits["DRAM"] = workload.dram_bytes / DRAM_BYTES_PER_US * CYCLES_PER_US
    limit = max(limits, key=limits.__getitem__)
    microseconds = LAUNCH_GAP_US + (lead + limits[limit]) / CYCLES_PER_US
    return LaunchEstimate(blocks, max(serial), workload.dram_bytes, l2_bytes, limit, microseconds)
