"""Estimates one block's cycles on an H100 from the stall counts and scoreboards of its code.

Instructions run in order, no forward branch is taken, and each loop runs for a given number of
trips. Latencies are round figures from microbenchmarks of Ampere and Hopper.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from kernel_budget.machine_code import Loop, SassInstruction

L1, L2, DRAM = 35, 280, 650
"""A load from global memory takes this many cycles, depending on where its data is."""

_LATENCY = {"LDS": 25, "LDSM": 30, "LDC": 30, "SHFL": 25, "REDUX": 25, "S2R": 25, "S2UR": 25}
_OTHER_LATENCY = 20
_OPERAND_READ = 10
_BARRIER = 20
_WGMMA_LATENCY = 60
_NO_SCOREBOARD = 7
_SIMULATED_TRIPS = 4
"""A loop is steady after this many trips, so later ones cost what the last of these did."""

_INTEGER_PIPE = re.compile(
    r"BMSK|CS2R|F2FP|FMNMX|FSEL|FSETP|I2FP|IABS|IADD3?|V?IMNMX|ISETP|LEA|LOP3|MOV|P2R|PLOP3|PRMT"
    r"|R2P|SEL|SGXT|SHF|VIADD(MNMX)?"
)


@dataclass(frozen=True)
class CodePath:
    """Describes the path that a block takes through a kernel.

    `trips` gives each loop's total trips, summed over all trips of the loops around it. The block
    branches past the functions in `skipped`. A load comes from DRAM, unless `latencies` names one
    of the functions that contain it.
    """

    trips: Mapping[str, float]
    skipped: Collection[str] = ()
    latencies: Mapping[str, int] = field(default_factory=dict)
    default_latency: int = DRAM

    def takes(self, instruction: SassInstruction) -> bool:
        return instruction.functions.isdisjoint(self.skipped)

    def trips_of(self, loop: Loop) -> float:
        branch = loop.body[-1]
        assert isinstance(branch, SassInstruction)
        return self.trips[loop.name] if self.takes(branch) else 0

    def latency(self, load: SassInstruction) -> int:
        return min(
            self.latencies.get(function, self.default_latency) for function in load.functions
        )


def _tensor_cycles(instruction: SassInstruction) -> int:
    """Returns tensor core cycles, at 512 products of 16-bit numbers a cycle, or 256 in tf32."""
    if instruction.name == "HGMMA":
        return max(16, int(instruction.opcode.split("x")[1]) // 2)
    return 4 if instruction.name == "HMMA" else 0


def pipe_cycles(
    body: list[SassInstruction | Loop], code_path: CodePath, trips: float = 1
) -> dict[str, float]:
    """Returns one warp's cycles on the `issue` port, the `integer` pipe and the `tensor` core."""
    busy = dict.fromkeys(("issue", "integer", "tensor"), 0.0)
    for item in body:
        if isinstance(item, Loop):
            if loop_trips := code_path.trips_of(item):
                for pipe, cycles in pipe_cycles(item.body, code_path, loop_trips).items():
                    busy[pipe] += cycles
        elif code_path.takes(item):
            busy["issue"] += trips
            if _INTEGER_PIPE.fullmatch(item.name):
                busy["integer"] += 2 * trips
            busy["tensor"] += trips * _tensor_cycles(item)
    return busy


def serial_cycles(body: list[SassInstruction | Loop], code_path: CodePath) -> float:
    """Returns the cycles that one warp takes when it has a multiprocessor to itself."""
    warp = _Warp(code_path)
    warp.run(body, 1)
    return warp.now


class _Warp:
    """Simulates the clock of one warp as it issues instructions."""

    def __init__(self, code_path: CodePath) -> None:
        self.code_path, self.now = code_path, 0.0
        self.scoreboards = [0.0] * 8
        self.copy_groups = [0.0]
        """This holds the end time of each group of asynchronous copies. The last is still open."""
        self.products_end = 0.0

    def run(self, body: list[SassInstruction | Loop], outer_trips: float) -> None:
        for item in body:
            if isinstance(item, Loop):
                self._repeat(item, outer_trips)
            elif self.code_path.takes(item):
                self._issue(item)

    def _repeat(self, loop: Loop, outer_trips: float) -> None:
        trips = self.code_path.trips_of(loop)
        left, last = trips / outer_trips, 0.0
        for _ in range(_SIMULATED_TRIPS):
            if left > 0:
                started = self.now
                self.run(loop.body, trips)
                left, last = left - 1, self.now - started
        # Extrapolate the remaining trips. `left` is negative if the last one was only a fraction.
        shift = left * last
        self.now, self.products_end = self.now + shift, self.products_end + shift
        self.scoreboards = [time + shift for time in self.scoreboards]
        self.copy_groups = [time + shift for time in self.copy_groups]

    def _issue(self, instruction: SassInstruction) -> None:
        awaited = [self.scoreboards[i] for i in range(6) if instruction.wait_mask >> i & 1]
        self.now, name = max([self.now, *awaited]), instruction.name
        if name == "LDGSTS":
            self.copy_groups[-1] = max(
                self.copy_groups[-1], self.now + self.code_path.latency(instruction)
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
            latency = self.code_path.latency(instruction)
        for scoreboard, wait in (
            (instruction.write_scoreboard, latency),
            (instruction.read_scoreboard, _OPERAND_READ),
        ):
            if scoreboard != _NO_SCOREBOARD:
                self.scoreboards[scoreboard] = max(self.scoreboards[scoreboard], self.now + wait)
        self.now += max(instruction.stall, 1) + (_BARRIER if name == "BAR" else 0)
