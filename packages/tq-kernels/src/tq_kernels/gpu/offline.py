"""Compile launches for a GPU that is not there, and read the machine code."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from tq_kernels.gpu.launch import Launch

_TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
_INTEGER_PIPE = re.compile(
    r"BMSK|CS2R|F2FP|FMNMX|FSEL|FSETP|I2FP|IABS|IADD3?|V?IMNMX|ISETP|LEA|LOP3|MOV|P2R|PLOP3|PRMT"
    r"|R2P|SEL|SGXT|SHF|VIADD(MNMX)?"
)


@dataclass(frozen=True)
class MachineCode:
    registers: int
    spilled_bytes: int
    shared_bytes: int
    main_loop: tuple[str, ...]
    """The opcodes of the longest loop that holds a tensor-core product."""

    @property
    def integer_instructions(self) -> int:
        return sum(bool(_INTEGER_PIPE.fullmatch(opcode)) for opcode in self.main_loop)


@dataclass(frozen=True)
class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    arch: int

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> str:
        return f"absent sm_{self.arch}"

    def get_current_stream(self, device: str) -> None:
        return None


@contextlib.contextmanager
def _targeting(arch: int) -> Iterator[None]:
    triton.runtime.driver.set_active(_AbsentGpu(arch))
    try:
        yield
    finally:
        triton.runtime.driver.set_active(None)


def compile_kernel(launch: Launch, arch: int) -> CompiledKernel:
    """Triton specialises on the launch's real arguments, exactly as it would on the device."""
    with _targeting(arch):
        return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)


def compile_launch(launch: Launch, arch: int) -> MachineCode:
    compiled = compile_kernel(launch, arch)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        listing = subprocess.check_output(
            [_TOOLS / "cuobjdump", "-res-usage", "-sass", cubin.name],
            text=True,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PATH": str(_TOOLS)},
        )
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", listing)
    return MachineCode(int(registers), int(stack), compiled.metadata.shared, _main_loop(listing))


def _main_loop(listing: str) -> tuple[str, ...]:
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?(\w+)([^;]*);", listing)
    loops: list[tuple[str, ...]] = [()]
    for address, opcode, operands in lines:
        if opcode == "BRA":
            low, high = int(operands.rpartition("0x")[2], 16), int(address, 16)
            body = tuple(name for at, name, _ in lines if low <= int(at, 16) <= high)
            if "EXIT" not in body and any(name.endswith("MMA") for name in body):
                loops.append(body)
    return max(loops, key=len)
