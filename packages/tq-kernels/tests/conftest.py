"""Triton kernels run on the PTX emulator, or with TQ_TEST_GPU=1 on the GPU.

TQ_TEST_ARCH names the emulated architecture, which is 90 by default.
TQ_TEST_JSON names a file that is rewritten after each test, so that a run cut short still tells.
"""

import json
import os
from pathlib import Path

import pytest
import torch

ON_GPU = os.environ.get("TQ_TEST_GPU") == "1"


class JsonReport:
    def __init__(self, path):
        self.path, self.rows = path, []

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            row = {"test": report.nodeid, "outcome": report.outcome, "seconds": report.duration}
            self.rows.append({**row, "error": report.longreprtext})
            self.path.write_text(json.dumps(self.rows, indent=1), encoding="utf-8")


def pytest_itemcollected(item):
    if "triton_device" in item.fixturenames:
        item.add_marker(pytest.mark.triton)


def pytest_configure(config):
    if ON_GPU and not torch.cuda.is_available():
        raise pytest.UsageError("TQ_TEST_GPU=1 needs an NVIDIA GPU, and PyTorch sees none.")
    if (path := os.environ.get("TQ_TEST_JSON")) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(JsonReport(Path(path)))


@pytest.fixture
def device():
    """Gives the real device, whose own kernels can take histories too long to emulate."""
    return "cuda" if ON_GPU else "cpu"


@pytest.fixture
def triton_device():
    """Gives the device on which `tq_kernels` uses Triton kernels. Their scratch starts as NaN."""
    if ON_GPU:
        yield torch.device("cuda")
        return
    from emulated_gpu import emulated_kernels

    torch.use_deterministic_algorithms(True)
    with emulated_kernels(int(os.environ.get("TQ_TEST_ARCH", 90)), multiprocessors=2):
        yield torch.device("cpu")
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["cpu", pytest.param("triton", marks=pytest.mark.triton)])
def kernels(request):
    """Makes `tq_kernels` use one implementation, and gives its device."""
    return "cpu" if request.param == "cpu" else request.getfixturevalue("triton_device")
