"""Vectorised, threaded CPU kernels, compiled by numba on first use and cached on disk."""

from typing import Any

import torch

from tq_kernels.cpu.attention import attend
from tq_kernels.cpu.encode import store
from tq_kernels.paged import Batch, LayerCache

__all__ = ["attend", "step", "store"]


def step(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: LayerCache,
    batch: Batch,
    *rest: Any,
) -> None:
    store(key, value, cache, batch)
    attend(query, key, value, cache, batch, *rest)
