"""One block's cycles on an H100, estimated from the stall counts and scoreboards of its code.

Instructions run in order, no forward branch is taken, and a loop runs as often as it is told.
Latencies are round figures from microbenchmarks of Ampere and Hopper.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from kernel_budget.machine_code import Instruction, Loop

L1, L2, DRAM = 35, 280, 650
"""The cycles that a load from global memory takes, by where its data is."""

_LATENCY = {"LDS": 25, "LDSM": 30, "LDC": 30, "SHFL": 25, "REDUX": 25, "S2R": 25, "S2UR": 25}
_OTHER_LATENCY = 20
_OPERAND_READ = 10
_BARRIER = 20
_WGMMA_LATENCY = 60
_NO_BOARD = 7
_SIMULATED_TRIPS = 4
"""A loop is steady by then, and later trips cost what the last of these did."""

_INTEGER_PIPE = re.compile(
    r"BMSK|CS2R|F2FP|FMNMX|FSEL|FSETP|I2FP|IABS|IADD3?|V?IMNMX|ISETP|LEA|LOP3|MOV|P2R|PLOP3|PRMT"
    r"|R2P|SEL|SGXT|SHF|VIADD(MNMX)?"
)


@dataclass(frozen=True)
class Route:
    """The way that a block takes through a kernel.

    `trips` counts every loop's trips in all, over all trips of the loops around it. The `skipped`
    functions are those that it branches past. Loads come from DRAM, unless `latencies` names one
    of the functions that they are in.
    """

    trips: Mapping[str, float]
    skipped: Collection[str] = ()
    latencies: Mapping[str, int] = field(default_factory=dict)
    usual_latency: int = DRAM

    def takes(self, instruction: Instruction) -> bool:
        return instruction.functions.isdisjoint(self.skipped)

    def trips_of(self, loop: Loop) -> float:
        branch = loop.body[-1]
        assert isinstance(branch, Instruction)
        return self.trips[loop.name] if self.takes(branch) else 0

    def latency(self, load: Instruction) -> int:
        return min(self.latencies.get(function, self.usual_latency) for function in load.functions)


def _tensor_cycles(instruction: Instruction) -> int:
    """A scheduler's tensor core does 512 products of 16-bit numbers a cycle, or 256 in tf32."""
    if instruction.name == "HGMMA":
        return max(16, int(instruction.opcode.split("x")[1]) // 2)
    return 4 if instruction.name == "HMMA" else 0


def pipe_cycles(body: list[Instruction | Loop], route: Route, trips: float = 1) -> dict[str, float]:
    """How long one warp occupies its scheduler's `issue` port, `integer` pipe and `tensor` core."""
    busy = dict.fromkeys(("issue", "integer", "tensor"), 0.0)
    for item in body:
        if isinstance(item, Loop):
            if own := route.trips_of(item):
                for pipe, cycles in pipe_cycles(item.body, route, own).items():
                    busy[pipe] += cycles
        elif route.takes(item):
            busy["issue"] += trips
            busy["integer"] += 2 * trips * bool(_INTEGER_PIPE.fullmatch(item.name))
            busy["tensor"] += trips * _tensor_cycles(item)
    return busy


def serial_cycles(body: list[Instruction | Loop], route: Route) -> float:
    """How long one warp takes with its multiprocessor to itself."""
    warp = _Warp(route)
    warp.run(body, 1)
    return warp.now


class _Warp:
    def __init__(self, route: Route) -> None:
        self.route, self.now = route, 0.0
        self.boards = [0.0] * 8
        self.copy_groups = [0.0]
        """When each group of asynchronous copies ends. The last group is still open."""
        self.products_end = 0.0

    def run(self, body: list[Instruction | Loop], outer_trips: float) -> None:
        for item in body:
            if isinstance(item, Loop):
                self._repeat(item, outer_trips)
            elif self.route.takes(item):
                self._issue(item)

    def _repeat(self, loop: Loop, outer_trips: float) -> None:
        trips = self.route.trips_of(loop)
        left, last = trips / outer_trips, 0.0
        for _ in range(_SIMULATED_TRIPS):
            if left > 0:
                started = self.now
                self.run(loop.body, trips)
                left, last = left - 1, self.now - started
        # A fraction of a trip too many is given back, just as further trips are added.
        shift = left * last
        self.now, self.products_end = self.now + shift, self.products_end + shift
        self.boards = [time + shift for time in self.boards]
        self.copy_groups = [time + shift for time in self.copy_groups]

    def _issue(self, instruction: Instruction) -> None:
        awaited = [self.boards[i] for i in range(6) if instruction.awaited_boards >> i & 1]
        self.now, name = max([self.now, *awaited]), instruction.name
        if name == "LDGSTS":
            self.copy_groups[-1] = max(
                self.copy_groups[-1], self.now + self.route.latency(instruction)
            )
        elif name == "LDGDEPBAR":
            self.copy_groups.append(0)
        elif name == "DEPBAR":
            pending = int(instruction.operands.split(",")[1], 16)
            while len(self.copy_groups) > pending + 1:
                self.now = max(self.now, self.copy_groups.pop(0))
        elif name == "HGMMA":
            self.products_end = max(self.products_end, self.now) + _tensor_cycles(instruction)
        elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            self.now = max(self.now, self.products_end + _WGMMA_LATENCY)

        latency = _LATENCY.get(name, _OTHER_LATENCY)
        if name == "LDG":
            latency = self.route.latency(instruction)
        for board, wait in (
            (instruction.write_board, latency),
            (instruction.read_board, _OPERAND_READ),
        ):
            if board != _NO_BOARD:
                self.boards[board] = max(self.boards[board], self.now + wait)
        self.now += max(instruction.stall, 1) + (_BARRIER if name == "BAR" else 0)
