"""Compiles a launch for a GPU that need not be present, and parses its machine code."""

import ast
import functools
import linecache
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import triton
from triton.compiler import CompiledKernel

import ptxsim
from tq_kernels.gpu.launch import KernelLaunch

_TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
_LINE = re.compile(
    r'//## File "(?P<file>[^"]+)", line (?P<line>\d+)'
    r"|^(?P<label>\.L_\w+):"
    r"|/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?(?P<opcode>[\w.]+)(?P<operands>[^;]*);"
    r"\s*/\* 0x\w+ \*/\s*/\* 0x(?P<high_word>\w+) \*/",
    re.MULTILINE,
)
_CONTROL_SHIFT = 41
"""The scheduling fields start at this bit of an instruction's high word (Jia et al., 2018)."""


class SassInstruction(NamedTuple):
    """Describes one SASS instruction. A warp waits for slow results on six scoreboards."""

    opcode: str
    operands: str
    stall: int
    write_scoreboard: int
    read_scoreboard: int
    wait_mask: int
    functions: frozenset[str]
    """These are the Python function that it came from, and those into which that was inlined."""

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]


class Loop(NamedTuple):
    name: str
    """The name joins the Python function and the loop's variable, as in `attend_pages.tile`."""
    body: list["SassInstruction | Loop"]


@dataclass(frozen=True)
class MachineCode:
    warps: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    body: list[SassInstruction | Loop]


def compile_kernel(launch: KernelLaunch, arch: int) -> CompiledKernel:
    """Compiles with Triton specialising on the launch's arguments, as it would on the device."""
    with ptxsim.emulating(arch):
        return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)


def compile_launch(launch: KernelLaunch, arch: int) -> MachineCode:
    return _disassemble(compile_kernel(launch, arch))


@functools.cache
def _disassemble(compiled: CompiledKernel) -> MachineCode:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()

        def tool(name: str, *flags: str) -> str:
            command = [str(_TOOLS / name), *flags, cubin.name]
            return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)

        usage, listing = tool("cuobjdump", "-res-usage"), tool("nvdisasm", "-gi", "-hex", "-c")
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", usage)
    warps, shared = compiled.metadata.num_warps, compiled.metadata.shared
    return MachineCode(warps, int(registers), int(stack), shared, _parse(listing))


def _parse(listing: str) -> list[SassInstruction | Loop]:
    """Returns the instructions in order, nested in loops. A backward branch closes a loop."""
    body: list[SassInstruction | Loop] = []
    labels: dict[str, int] = {}
    sources: list[tuple[str, int]] = []
    follows_instruction = False
    for match in _LINE.finditer(listing):
        if match["label"]:
            labels[match["label"]] = len(body)
        elif match["file"]:
            # Source lines come innermost first, and hold until the next run of them.
            sources = [] if follows_instruction else sources
            sources.append((_local_path(match["file"]), int(match["line"])))
            follows_instruction = False
        else:
            follows_instruction = True
            control = int(match["high_word"], 16) >> _CONTROL_SHIFT
            instruction = SassInstruction(
                match["opcode"],
                match["operands"],
                stall=control & 15,
                write_scoreboard=control >> 5 & 7,
                read_scoreboard=control >> 8 & 7,
                wait_mask=control >> 11 & 63,
                functions=frozenset(_function_at(*source) for source in sources),
            )
            body.append(instruction)
            target = re.search(r"\.L_\w+", match["operands"])
            if match["opcode"].startswith("BRA") and target and target[0] in labels:
                first = labels[target[0]]
                if first == len(body) - 1:
                    return body[:-1]  # A branch to itself pads the end of every kernel.
                body[first:] = [Loop(_loop_name(*sources[0]), body[first:])]
    return body


@functools.cache
def _local_path(recorded: str) -> str:
    """Returns the imported file whose path has the longest ending in common with `recorded`.

    Triton's cache key ignores paths, so a cached kernel may name the files of another checkout.
    """
    files = [getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.values()]
    parts = Path(recorded).parts
    for first in range(len(parts)):
        ending = str(Path(*parts[first:]))
        for file in files:
            if file and f"/{file}".endswith(f"/{ending}"):
                return file
    return recorded


@functools.cache
def _functions(path: str) -> list[ast.FunctionDef]:
    module = ast.parse(Path(path).read_text(encoding="utf-8"))
    return [node for node in module.body if isinstance(node, ast.FunctionDef)]


@functools.cache
def _function_at(path: str, line: int) -> str:
    return next((f.name for f in reversed(_functions(path)) if f.lineno <= line), "")


def _loop_name(path: str, line: int) -> str:
    header = re.search(r"(?:for|while) (?:tl.condition\()?(\w+)", linecache.getline(path, line))
    return f"{_function_at(path, line)}.{header[1] if header else line}"
