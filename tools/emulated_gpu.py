"""Sends `tq_kernels`' calls on CPU tensors to the Triton kernels, and runs those on `ptxsim`."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

import ptxsim
from tq_kernels import dispatch, gpu
from tq_kernels.gpu import launch
from tq_kernels.gpu.device import Gpu

_NO_DEVICE: Any = -1
"""`torch.cuda.device` does nothing for a negative index, so the real `run` needs no GPU."""


@contextlib.contextmanager
def emulated_kernels(
    arch: int = 90, multiprocessors: int = 2, check_races: bool = True
) -> Iterator[ptxsim.Driver]:
    """Yields the emulator's driver. Launches are planned for a small GPU, as blocks run in turn."""
    usual_run, planned = launch.run, Gpu(arch, multiprocessors, use_ptx=True)

    def run(launches: list[launch.KernelLaunch], device: torch.device) -> None:
        for each in launches:
            driver.indirect = each.indirect
            usual_run([each], _NO_DEVICE)
        driver.indirect = ()

    with (
        ptxsim.emulating(arch, check_races) as driver,
        mock.patch.object(launch, "run", run),
        mock.patch.object(gpu, "inspect_device", return_value=planned),
        mock.patch.object(dispatch, "_implementation", return_value=gpu),
    ):
        yield driver
