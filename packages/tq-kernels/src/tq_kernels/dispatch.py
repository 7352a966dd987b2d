"""Defines the entry points, which validate their arguments and dispatch on the device.

An implementation is imported on first use, so only the CPU kernels need numba and OpenMP, and only
the GPU kernels need Triton. Baseline codecs that no fused kernel supports fall back to the PyTorch
reference, which synchronises with the device.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch

from tq_core import Codec, ShapedCodec
from tq_kernels import reference
from tq_kernels.layout import PAGE_TOKENS
from tq_kernels.paged import Batch, LayerCache, Scoring, check_tensor

_MAX_BLOCK_ROWS = 64
_MAX_PROGRAM_ROWS = 1 << 15
"""This bounds the total rows of the programs that the largest GPU runs at once."""


@functools.cache
def _implementation(device: torch.device) -> ModuleType:
    name = {"cpu": "cpu", "cuda": "gpu"}.get(device.type, "reference")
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
    capacity = batch.sink_table.shape[1] * cache.sinks.shape[2]
    if not 0 <= cache.num_sinks <= capacity:
        raise ValueError(f"{cache.num_sinks} sinks do not fit the {capacity} slots of sink_table")


def _checked_output(
    query: torch.Tensor,
    key: torch.Tensor,
    cache: LayerCache,
    scoring: Scoring,
    out: torch.Tensor | None,
) -> torch.Tensor:
    num_heads = query.shape[-2]
    check_tensor("query", query, (len(key), num_heads, cache.keys.dim), key.dtype, cache)
    if num_heads % cache.num_kv_heads:
        raise ValueError(
            f"{num_heads} query heads cannot share {cache.num_kv_heads} KV heads evenly"
        )
    if scoring.sink_logits is not None:
        check_tensor("sink_logits", scoring.sink_logits, (num_heads,), torch.float32, cache)
    shape = (len(key), num_heads, cache.values.dim)
    if out is None:
        return query.new_empty(shape)
    check_tensor("out", out, shape, key.dtype, cache)
    return out


def _has_fused_store(cache: LayerCache) -> bool:
    return isinstance(cache.keys, ShapedCodec) and isinstance(cache.values, ShapedCodec)


def _has_fused_attend(cache: LayerCache) -> bool:
    return all(segment.scales == 1 for segment in cache.keys.segments + cache.values.segments)


def _kernels(cache: LayerCache, fused: bool, launchers: dict[torch.device, Any]) -> Any:
    """Returns the object whose `store`, `attend` and `read` serve `cache`.

    That is a module of kernels or, on a GPU, the forward pass's launcher, which is created on first
    use and kept in `launchers`.
    """
    device = cache.pages.device
    module = _implementation(device) if fused else reference
    if not hasattr(module, "start_pass"):
        return module
    if device not in launchers:
        launchers[device] = module.start_pass(device)
    return launchers[device]


class ForwardPass:
    """Runs the layers of one forward pass, so that on a GPU they share planning and encoding.

    The reading of pages is planned once for each `Batch`, whose tensors must not change meanwhile.
    Exact tokens are stored at once, but **pages are sure to hold the new tokens only after
    `encode`**, which writes those of all layers in one launch. The methods take the arguments of
    the functions with the same names.
    """

    def __init__(self) -> None:
        self._launchers: dict[torch.device, Any] = {}

    def store(
        self, key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch
    ) -> None:
        _check_step(key, value, cache, batch)
        if batch.max_query_len:
            kernels = _kernels(cache, _has_fused_store(cache), self._launchers)
            kernels.store(key, value, cache, batch)

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cache: LayerCache,
        batch: Batch,
        scoring: Scoring,
        out: torch.Tensor | None = None,
        store: bool = False,
    ) -> torch.Tensor:
        """Attends, and with `store=True` also stores the step's tokens, as `step` does."""
        _check_step(key, value, cache, batch)
        out = _checked_output(query, key, cache, scoring, out)
        if not batch.max_query_len:
            return out
        if store:
            store_kernels = _kernels(cache, _has_fused_store(cache), self._launchers)
            if hasattr(store_kernels, "step"):
                store_kernels.step(query, key, value, cache, batch, scoring, out)
                return out
            store_kernels.store(key, value, cache, batch)
        attend_kernels = _kernels(cache, _has_fused_attend(cache), self._launchers)
        attend_kernels.attend(query, key, value, cache, batch, scoring, out)
        return out

    def encode(self) -> None:
        """Writes the pages of every token stored so far. The pass may continue afterwards."""
        for launcher in self._launchers.values():
            launcher.encode()


def store(key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch) -> None:
    """Stores the step's `[tokens, num_kv_heads, head_dim]` keys and values in `cache`'s pools."""
    forward = ForwardPass()
    forward.store(key, value, cache, batch)
    forward.encode()


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: LayerCache,
    batch: Batch,
    scoring: Scoring,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns causal attention `[tokens, heads, value_dim]` for `query [tokens, heads, key_dim]`.

    Decode steps and prefill chunks may share a batch. Extra memory does not grow with the history.
    The step's own tokens are read from `key` and `value`, so `store` may run before or after this,
    unless it would overwrite a ring buffer. Rows that belong to no sequence are left untouched.
    """
    return ForwardPass().attend(query, key, value, cache, batch, scoring, out)


def step(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: LayerCache,
    batch: Batch,
    scoring: Scoring,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Runs `store` and `attend` together, which saves a launch on a GPU.

    No sequence may read what the step stores: neither a ring buffer's slots that it overwrites,
    nor blocks that it shares with a sequence that is filling them.
    """
    forward = ForwardPass()
    out = forward.attend(query, key, value, cache, batch, scoring, out, store=True)
    forward.encode()
    return out


def read(
    cache: LayerCache, batch: Batch, sequence: int, low: int, high: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns one sequence's keys and values from `low` up to `high`, as `attend` sees them.

    Both are `[high - low, num_kv_heads, head_dim]` views of one new tensor, in the model's dtype.
    `high` is trusted not to pass the sequence's first new token. As with `attend`, `store` must
    not have overwritten a ring buffer.
    """
    if not 0 <= sequence < batch.size:
        raise ValueError(f"sequence must be from 0 to {batch.size - 1}, not {sequence}")
    capacity = batch.page_table.shape[1] * PAGE_TOKENS
    if not 0 <= low <= high <= capacity:
        raise ValueError(f"positions {low} up to {high} are not within page_table's {capacity}")
    check_tensor("seq_lens", batch.seq_lens, (batch.size,), torch.int32, cache)
    out = cache.recent.new_empty(high - low, cache.num_kv_heads, cache.recent.shape[-1])
    if low < high:
        kernels = _kernels(cache, _has_fused_attend(cache), launchers={})
        kernels.read(cache, batch, sequence, low, out)
    return out[..., : cache.keys.dim], out.narrow(-1, cache.value_offset, cache.values.dim)


def scratch_bytes(query: torch.Tensor, sequences: int, keys: Codec, values: Codec) -> int:
    """Returns a bound on what `attend` allocates on a GPU, for `query` in up to `sequences`."""
    rows = query.shape[:2].numel()
    # Each sequence's rows are padded to whole blocks, and each program adds one block of pieces.
    piece_rows = rows + _MAX_BLOCK_ROWS * sequences * len(keys.mean) + _MAX_PROGRAM_ROWS
    pieces = piece_rows * (2 * values.width + 4)
    exact = rows * (query.itemsize * values.dim + 8)
    mapped = rows * (4 * keys.width + 4)
    # Wide values' pieces are merged into a second set, once the mapped queries have been freed.
    return exact + pieces + max(mapped, pieces)
