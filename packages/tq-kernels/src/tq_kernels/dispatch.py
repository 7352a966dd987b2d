"""The two entry points. They validate, and the device picks the implementation.

The baseline codecs use the twin where no kernel implements them, and so wait for the device.
"""

import functools
import importlib
from types import ModuleType

import torch

from tq_core import Codec, ShapedCodec
from tq_kernels import twin
from tq_kernels.paged import Batch, LayerCache, check_tensor

_MAX_SPLIT_ROWS = 1 << 16
"""Histories are split only until the device is full, so splits add a bounded number of rows."""


@functools.cache
def _implementation(device: torch.device) -> ModuleType:
    name = {"cpu": "cpu", "cuda": "gpu"}.get(device.type, "twin")
    return importlib.import_module(f"tq_kernels.{name}")


def check_device(device: torch.device) -> None:
    """Raises `RuntimeError` for a GPU that the kernels cannot use. Call it before graph capture."""
    if device.type == "cuda":
        _implementation(device).inspect_device(device)


def _check_step(key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch) -> None:
    rows = (len(key), cache.num_kv_heads)
    check_tensor("key", key, (*rows, cache.keys.dim), cache.recent.dtype, cache)
    check_tensor("value", value, (*rows, cache.values.dim), cache.recent.dtype, cache)
    check_tensor("seq_lens", batch.seq_lens, (batch.size,), torch.int32, cache)
    if not 0 <= cache.num_sinks <= (room := batch.sink_table.shape[1] * cache.sinks.shape[2]):
        raise ValueError(f"{cache.num_sinks} sinks do not fit the {room} slots of sink_table")


def store(key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch) -> None:
    """Encode the step's `[tokens, kv_heads, dim]` keys and values into `cache`'s three pools."""
    _check_step(key, value, cache, batch)
    if batch.max_query_len:
        fused = isinstance(cache.keys, ShapedCodec) and isinstance(cache.values, ShapedCodec)
        (_implementation(key.device) if fused else twin).store(key, value, cache, batch)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: LayerCache,
    batch: Batch,
    scale: float,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Causal attention of `query [tokens, heads, key_dim]`, as `[tokens, heads, value_dim]`.

    Decode steps and prefill chunks may share a batch. Extra memory does not grow with the history.
    The step's own tokens are read from `key` and `value`, so `store` may run before or after this,
    unless it would overwrite a ring buffer. Rows that belong to no sequence are left untouched.
    """
    _check_step(key, value, cache, batch)
    heads = query.shape[-2]
    check_tensor("query", query, (len(key), heads, cache.keys.dim), key.dtype, cache)
    if heads % cache.num_kv_heads:
        raise ValueError(f"{heads} query heads cannot share {cache.num_kv_heads} KV heads evenly")
    shape = (len(key), heads, cache.values.dim)
    if out is None:
        out = query.new_empty(shape)
    else:
        check_tensor("out", out, shape, key.dtype, cache)
    if batch.max_query_len:
        fused = all(s.scales == 1 for s in cache.keys.segments + cache.values.segments)
        (_implementation(key.device) if fused else twin).attend(
            query, key, value, cache, batch, scale, out
        )
    return out


def scratch_bytes(rows: int, keys: Codec, values: Codec) -> int:
    """An upper bound on what `attend` allocates on a GPU for `rows`, tokens times query heads."""
    return rows * (2 * keys.width + 4) + (rows + _MAX_SPLIT_ROWS) * 4 * (values.width + 1)
