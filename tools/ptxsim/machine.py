"""Runs a kernel's blocks one after another, and the threads of a block together."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from ptxsim import arithmetic, matrix, transfer  # noqa: F401 (they fill DECODERS)
from ptxsim.memory import Array, Fault, GlobalMemory
from ptxsim.overlap import LaunchOverlap
from ptxsim.parse import PtxInstruction, parse
from ptxsim.state import DECODERS, BlockState, Mask, Operation

_COLLECTIVE = {"bar", "barrier", "ldmatrix", "mma", "redux", "shfl", "stmatrix", "wgmma"}


class Machine:
    def __init__(self, ptx: str, threads: int, shared_bytes: int) -> None:
        self.kernel, self.shared_bytes = parse(ptx), shared_bytes
        self.state = BlockState(self.kernel, threads)
        self.steps = [self._decode(instruction) for instruction in self.kernel.instructions]
        self.guards = [
            self.state.view((instruction.guard or "1").lstrip("!"), "pred")
            for instruction in self.kernel.instructions
        ]
        self.executed = 0

    def _decode(self, instruction: PtxInstruction) -> Operation | None:
        if instruction.name in ("bra", "brx", "ret", "exit"):
            return None
        if instruction.name not in DECODERS:
            raise NotImplementedError(str(instruction))
        return DECODERS[instruction.name](self.state, instruction)

    def launch(
        self,
        grid: Sequence[int],
        parameters: Sequence[int],
        tensors: Sequence[torch.Tensor],
        check_races: bool,
        overlap: LaunchOverlap,
    ) -> None:
        state = self.state
        state.clock[:] = 0
        state.global_memory = GlobalMemory(tensors, state.clock, check_races, overlap.use)
        state.overlap = overlap
        for name, bits in zip(self.kernel.parameters, parameters, strict=True):
            state.set(name, bits)
        for block in itertools.product(*map(range, grid)):
            for axis, index, size in zip("xyz", block, grid, strict=True):
                state.set(f"%ctaid.{axis}", index)
                state.set(f"%nctaid.{axis}", size)
            state.begin_block(self.shared_bytes)
            with np.errstate(all="ignore"):
                self._run_block(block)

    def _run_block(self, block: tuple[int, ...]) -> None:
        """Runs one block. Diverging threads go on in groups, which join at the next collective."""
        instructions = self.kernel.instructions
        groups: dict[int, Array] = {0: np.ones(len(self.state.threads), bool)}
        while groups:
            ready = [
                pc
                for pc, threads in groups.items()
                if instructions[pc].name not in _COLLECTIVE or threads.all()
            ]
            if not ready:
                raise Fault(f"only some threads reach {instructions[min(groups)]}")
            for pc, threads in self._run_group(min(ready), groups.pop(min(ready)), block):
                if threads.any():
                    groups[pc] = groups.get(pc, False) | threads

    def _run_group(
        self, first: int, threads: Array, block: tuple[int, ...]
    ) -> list[tuple[int, Array]]:
        """Runs `threads` up to a branch, and returns each next instruction with its threads."""
        group = None if threads.all() else threads
        for pc in itertools.count(first):
            instruction, step, guard = self.kernel.instructions[pc], self.steps[pc], self.guards[pc]
            mask: Mask = group
            if instruction.guard:
                mask = threads & (~guard if instruction.guard[0] == "!" else guard)
            if step is None:
                break
            if mask is not None and instruction.name in _COLLECTIVE:
                if group is not None:
                    return [(pc, threads)]
                if not mask.any():
                    continue
                if not mask.all():
                    raise NotImplementedError(f"only some threads execute {instruction}")
            try:
                step(mask)
            except Fault as fault:
                raise Fault(f"{fault} in block {block} at {instruction}") from None
        self.executed += pc + 1 - first
        taken = threads if mask is None else mask
        onward = [(pc + 1, threads & ~taken)]
        if instruction.name == "bra":
            onward.append((self.kernel.labels[instruction.operands[0]], taken))
        elif instruction.name == "brx":
            index, table = instruction.operands
            for i, label in enumerate(self.kernel.jump_tables[table]):
                chosen = taken & (self.state.view(index, "u32") == i)
                onward.append((self.kernel.labels[label], chosen))
        return onward
