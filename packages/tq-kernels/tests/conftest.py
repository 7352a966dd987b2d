"""By default Triton kernels run in the interpreter. With TQ_TEST_GPU=1 they run on the GPU.

TQ_TEST_JSON names a file that is rewritten after each test, so that a run cut short still tells.
"""

import json
import os
from pathlib import Path

import pytest
import torch

ON_GPU = os.environ.get("TQ_TEST_GPU") == "1"
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


class JsonReport:
    def __init__(self, path):
        self.path, self.rows = path, []

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            row = {"test": report.nodeid, "outcome": report.outcome, "seconds": report.duration}
            self.rows.append({**row, "error": report.longreprtext})
            self.path.write_text(json.dumps(self.rows, indent=1), encoding="utf-8")


def pytest_configure(config):
    if ON_GPU and not torch.cuda.is_available():
        raise pytest.UsageError("TQ_TEST_GPU=1 needs an NVIDIA GPU, and PyTorch sees none.")
    if (path := os.environ.get("TQ_TEST_JSON")) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(JsonReport(Path(path)))


@pytest.fixture(scope="session")
def triton_device():
    if ON_GPU:
        return "cuda"
    from tq_kernels.gpu import interpreter

    interpreter.start()
    return "cpu"


@pytest.fixture(params=["cpu", "triton"])
def kernels(request, monkeypatch):
    """Makes `tq_kernels.store` and `attend` use one implementation, and gives its device."""
    if request.param == "cpu":
        return "cpu"
    device = request.getfixturevalue("triton_device")
    if device == "cpu":
        from tq_kernels import dispatch, gpu
        from tq_kernels.gpu import interpreter

        monkeypatch.setattr(dispatch, "_implementation", lambda device: gpu)
        monkeypatch.setattr(gpu, "inspect_device", lambda device: interpreter.start())
    return torch.device(device)
