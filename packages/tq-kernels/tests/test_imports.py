"""Only the CPU kernels need numba and OpenMP. Each test runs in a fresh interpreter."""

import subprocess
import sys

WITHOUT_OPENMP = """
import ctypes
import sys

import torch

find_symbol = ctypes.CDLL.__getitem__

def find_all_but_openmp(library, name):
    if name.startswith("GOMP_"):
        raise AttributeError(f"undefined symbol: {name}")
    return find_symbol(library, name)

ctypes.CDLL.__getitem__ = find_all_but_openmp

import tq_kernels
from tq_kernels.synthetic import Problem, Shape
"""

REFERENCE_AND_GPU = """
from tq_kernels import reference

query, key, value, cache, batch, scoring = Problem(Shape.uniform(32), [70], history=69).last_step()
reference.store(key, value, cache, batch)
reference.attend(query, key, value, cache, batch, scoring, torch.empty_like(query))

from tq_kernels import dispatch, gpu
from tq_kernels.gpu.device import Gpu

launches = []
dispatch._implementation = lambda device: gpu
gpu.inspect_device = lambda device: Gpu(90, 132, use_ptx=True)
gpu.launch.run = lambda batch, device: launches.extend(batch)
tq_kernels.step(*Problem(Shape.uniform(32), [70], "meta", history=69).last_step())
assert launches

assert not {"numba", "llvmlite", "tq_kernels.cpu"} & sys.modules.keys()
"""

CPU = """
import tq_kernels.cpu

print("imported")
tq_kernels.step(*Problem(Shape.uniform(32), [1]).last_step())
"""


def run_without_openmp(code):
    command = [sys.executable, "-c", WITHOUT_OPENMP + code]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_reference_and_the_gpu_path_need_neither_numba_nor_openmp():
    result = run_without_openmp(REFERENCE_AND_GPU)
    assert result.returncode == 0, result.stderr


def test_the_cpu_kernels_import_without_openmp_and_say_why_they_cannot_run():
    result = run_without_openmp(CPU)
    assert result.stdout == "imported\n"
    assert "RuntimeError: TurboQuant's CPU kernels run on PyTorch's OpenMP" in result.stderr
