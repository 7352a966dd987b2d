"""Tests the CPU kernels' two processor-specific operations, also for other processors."""

import ctypes

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from tq_kernels.cpu.isa import emit_dot8, emit_lookup

X86, ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"
TARGETS = {
    "avx512-vnni": (X86, {"avx2", "avx512bw", "avx512vl", "avx512vnni"}, "vpdpbusd", "zmm"),
    "avx512": (X86, {"avx2", "avx512bw"}, "vpmaddubsw", "vpshufb", "zmm"),
    "avx-vnni": (X86, {"avx2", "avxvnni"}, "vpdpbusd", "vpshufb"),
    "avx2": (X86, {"avx2"}, "vpmaddubsw", "vpshufb"),
    "ssse3": (X86, {"ssse3"}, "pshufb"),
    "baseline": (X86, {"sse2"}, "ret"),
    "neon": (ARM, {"neon"}, "tbl", "mla"),
}


def build(triple, features):
    """`run(table, indices, signed, total)` adds dot8(table[indices], signed, ...) to `total`."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    byte, module = ir.IntType(8), ir.Module()
    kinds = [ir.VectorType(byte, n) for n in (16, 64, 64)] + [ir.VectorType(ir.IntType(32), 16)]
    signature = ir.FunctionType(ir.VoidType(), [kind.as_pointer() for kind in kinds])
    function = ir.Function(module, signature, "run")
    builder = ir.IRBuilder(function.append_basic_block())
    table, indices, signed, total = (builder.load(x, align=1) for x in function.args)
    found = emit_lookup(builder, features, table, indices)
    result = emit_dot8(builder, features, total, found, signed, indices, signed)
    builder.store(result, function.args[3], align=1)
    builder.ret_void()
    flags = ",".join(f"+{feature}" for feature in features)
    machine = llvm.Target.from_triple(triple).create_target_machine(features=flags)
    return llvm.parse_assembly(str(module)), machine


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_compiles_to_its_own_instructions(name):
    triple, features, *instructions = TARGETS[name]
    module, machine = build(triple, features)
    assembly = machine.emit_assembly(module)
    assert all(instruction in assembly for instruction in instructions)


HOST = {name for name, present in llvm.get_host_cpu_features().items() if present}


@pytest.mark.parametrize("name", [name for name in TARGETS if TARGETS[name][1] <= HOST])
def test_each_target_that_this_processor_runs_computes_the_definition(name):
    random = np.random.default_rng(0)
    table, indices = (
        random.integers(128, size=16, dtype="u1"),
        random.integers(16, size=64, dtype="u1"),
    )
    signed, total = random.integers(-100, 100, size=64, dtype="i1"), np.arange(16, dtype="i4")
    expected = total + ((table[indices] + indices.astype(int)) * signed).reshape(16, 4).sum(1)
    with llvm.create_mcjit_compiler(*build(*TARGETS[name][:2])) as engine:
        run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(engine.get_function_address("run"))
        run(*(array.ctypes.data for array in (table, indices, signed, total)))
    assert np.array_equal(total, expected)
