"""Tests how the kernels are launched. Meta tensors have no contents, so a host sync fails."""

from types import SimpleNamespace

import pytest
import torch

from tq_kernels import ForwardPass, attend, dispatch, gpu, read, step
from tq_kernels.gpu import device
from tq_kernels.synthetic import Problem, Shape

SHAPES = {"grouped": Shape.uniform(128, num_kv_heads=8), "latent": Shape.latent(16)}


@pytest.fixture
def launches(monkeypatch):
    recorded = []
    monkeypatch.setattr(dispatch, "_implementation", lambda device: gpu)
    monkeypatch.setattr(gpu, "inspect_device", lambda _: device.Gpu(90, 132, True))
    monkeypatch.setattr(gpu.launch, "run", lambda launches, device: recorded.extend(launches))
    return recorded


def last_step(shape, new_tokens, length=1024):
    return Problem(shape, [length], "meta", history=length - new_tokens).last_step()


@pytest.mark.parametrize(("name", "per_layer"), [("grouped", 3), ("latent", 4)])
@pytest.mark.parametrize("new_tokens", [1, 8, 128])
def test_a_pass_adds_two_launches_to_its_layers_and_never_waits_for_the_device(
    launches, name, per_layer, new_tokens
):
    forward, arguments = ForwardPass(), last_step(SHAPES[name], new_tokens)
    for _ in range(32):
        forward.attend(*arguments, store=True)
    forward.encode()
    assert len(launches) == 32 * per_layer + 2


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_read_is_one_launch_and_never_waits_for_the_device(launches, shape):
    read(*last_step(shape, 1)[3:5], 0, 10, 1000)
    assert len(launches) == 1


@pytest.mark.parametrize("new_tokens", range(1, 9))
def test_speculative_tokens_share_one_read_of_the_pages(launches, new_tokens):
    step(*last_step(SHAPES["grouped"], new_tokens))
    assert len(launches[0].arguments[0].tasks) == 1


def inspect(monkeypatch, major, ptx_is_right):
    properties = SimpleNamespace(major=major, minor=0, multi_processor_count=4, name="a test GPU")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(device, "lookup_is_right", lambda _, use_ptx: ptx_is_right)
    return device.inspect_device.__wrapped__(-1)


def test_wrong_ptx_is_replaced_by_the_portable_lookup_with_a_warning(monkeypatch):
    assert inspect(monkeypatch, 9, ptx_is_right=True).use_ptx
    with pytest.warns(RuntimeWarning, match="portable"):
        assert not inspect(monkeypatch, 9, ptx_is_right=False).use_ptx


def test_a_gpu_before_ampere_is_refused(monkeypatch):
    with pytest.raises(RuntimeError, match="from Ampere"):
        inspect(monkeypatch, 7, ptx_is_right=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda q, k, v: (q[:, :3], k, v), "3 query heads cannot share 2"),
        (lambda q, k, v: (q, k[..., :16], v), r"key must have shape \[5, 2, 32\]"),
        (lambda q, k, v: (q, k, v.half()), "value must be torch.float32"),
        (lambda q, k, v: (q.mT.contiguous().mT, k, v), "query must be contiguous"),
    ],
)
def test_mismatched_tensors_are_refused(damage, message):
    problem = Problem(Shape.uniform(32), [5])
    *tensors, batch = problem.step([0], [5])
    with pytest.raises(ValueError, match=message):
        attend(*damage(*tensors), problem.cache, batch, problem.scoring)
