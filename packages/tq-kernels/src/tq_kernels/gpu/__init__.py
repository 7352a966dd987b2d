"""Triton kernels for NVIDIA GPUs from sm_80 on. They never synchronise with the host."""

import functools
from typing import Any

import torch

from tq_kernels.gpu import launch
from tq_kernels.gpu.device import inspect_device
from tq_kernels.gpu.launch import attend_launches, read_launches, store_launches
from tq_kernels.paged import Batch, LayerCache


def store(key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch) -> None:
    launch.run(store_launches(key, value, cache, batch), key.device)


def attend(query: torch.Tensor, *arguments: Any, store: bool = False) -> None:
    gpu = inspect_device(query.device)
    launch.run(attend_launches(query, *arguments, gpu=gpu, store=store), query.device)


def read(cache: LayerCache, batch: Batch, sequence: int, low: int, out: torch.Tensor) -> None:
    launch.run(
        read_launches(cache, batch, sequence, low, out, gpu=inspect_device(out.device)), out.device
    )


step = functools.partial(attend, store=True)
