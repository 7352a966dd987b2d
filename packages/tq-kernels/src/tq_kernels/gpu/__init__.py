"""Triton kernels for NVIDIA GPUs from sm_80 on. They never synchronise with the host."""

import torch

from tq_kernels.gpu.device import inspect_device
from tq_kernels.gpu.launch import attend_launches, run, store_launches
from tq_kernels.paged import Batch, LayerCache


def store(key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch) -> None:
    run(store_launches(key, value, cache, batch), key.device)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: LayerCache,
    batch: Batch,
    scale: float,
    out: torch.Tensor,
) -> None:
    gpu = inspect_device(key.device)
    run(attend_launches(query, key, value, cache, batch, scale, out, gpu), key.device)
