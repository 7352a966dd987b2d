"""By default Triton kernels run in the interpreter. With TQ_TEST_GPU=1 they run on the GPU."""

import os

import pytest
import torch

ON_GPU = os.environ.get("TQ_TEST_GPU") == "1"
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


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
