"""The entry points. They validate, and the device picks the implementation.

The baseline codecs use the twin where no kernel implements them, and so wait for the device.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch

from tq_core import Codec, ShapedCodec
from tq_kernels import twin
from tq_kernels.layout import PAGE_TOKENS
from tq_kernels.paged import Batch, LayerCache, Scoring, check_tensor

_MAX_BLOCK_ROWS = 64
_MAX_PROGRAM_ROWS = 1 << 15
"""The rows of all the programs that the largest GPU runs at once."""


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


def _checked_output(
    query: torch.Tensor,
    key: torch.Tensor,
    cache: LayerCache,
    scoring: Scoring,
    out: torch.Tensor | None,
) -> torch.Tensor:
    heads = query.shape[-2]
    check_tensor("query", query, (len(key), heads, cache.keys.dim), key.dtype, cache)
    if heads % cache.num_kv_heads:
        raise ValueError(f"{heads} query heads cannot share {cache.num_kv_heads} KV heads evenly")
    if scoring.sink_logits is not None:
        check_tensor("sink_logits", scoring.sink_logits, (heads,), torch.float32, cache)
    shape = (len(key), heads, cache.values.dim)
    if out is None:
        return query.new_empty(shape)
    check_tensor("out", out, shape, key.dtype, cache)
    return out


def _stores_fused(cache: LayerCache) -> bool:
    return isinstance(cache.keys, ShapedCodec) and isinstance(cache.values, ShapedCodec)


def _attends_fused(cache: LayerCache) -> bool:
    return all(segment.scales == 1 for segment in cache.keys.segments + cache.values.segments)


def _kernels(cache: LayerCache, fused: bool, launchers: dict[torch.device, Any]) -> Any:
    """A module of kernels, or for a GPU the pass's launcher, which is kept in `launchers`."""
    device = cache.pages.device
    module = _implementation(device) if fused else twin
    if not hasattr(module, "start_pass"):
        return module
    if device not in launchers:
        launchers[device] = module.start_pass(device)
    return launchers[device]


class ForwardPass:
    """The layers of one forward pass, which on a GPU share what need not be done for each.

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
            _kernels(cache, _stores_fused(cache), self._launchers).store(key, value, cache, batch)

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
        """With `store`, the step's tokens are stored too, as by `step`."""
        _check_step(key, value, cache, batch)
        out = _checked_output(query, key, cache, scoring, out)
        if not batch.max_query_len:
            return out
        if store:
            storer = _kernels(cache, _stores_fused(cache), self._launchers)
            if hasattr(storer, "step"):
                storer.step(query, key, value, cache, batch, scoring, out)
                return out
            storer.store(key, value, cache, batch)
        attender = _kernels(cache, _attends_fused(cache), self._launchers)
        attender.attend(query, key, value, cache, batch, scoring, out)
        return out

    def encode(self) -> None:
        """Write the pages of every token stored so far. The pass may go on afterwards."""
        for launcher in self._launchers.values():
            launcher.encode()


def store(key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch) -> None:
    """Encode the step's `[tokens, kv_heads, dim]` keys and values into `cache`'s three pools."""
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
    """Causal attention of `query [tokens, heads, key_dim]`, as `[tokens, heads, value_dim]`.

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
    """`store` and `attend` together, which saves a launch on a GPU.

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
    """One sequence's keys and values at positions `low` up to `high`, as `attend` sees them.

    Both are `[high - low, kv_heads, dim]` views of one new tensor, in the exact tokens' dtype.
    `high` is trusted not to pass the sequence's first new token. As with `attend`, `store` must
    not have overwritten a ring buffer.
    """
    if not 0 <= sequence < batch.size:
        raise ValueError(f"sequence must be from 0 to {batch.size - 1}, not {sequence}")
    room = batch.page_table.shape[1] * PAGE_TOKENS
    if not 0 <= low <= high <= room:
        raise ValueError(f"positions {low} up to {high} are not within page_table's {room}")
    check_tensor("seq_lens", batch.seq_lens, (batch.size,), torch.int32, cache)
    out = cache.recent.new_empty(high - low, cache.num_kv_heads, cache.recent.shape[-1])
    if low < high:
        kernels = _kernels(cache, _attends_fused(cache), {})
        kernels.read(cache, batch, sequence, low, out)
    return out[..., : cache.keys.dim], out.narrow(-1, cache.value_offset, cache.values.dim)


def scratch_bytes(query: torch.Tensor, sequences: int, keys: Codec, values: Codec) -> int:
    """An upper bound on what `attend` allocates on a GPU, for `query` in up to `sequences`."""
    rows = query.shape[:2].numel()
    # Each sequence's rows are padded to whole blocks, and each program adds one block of pieces.
    piece_rows = rows + _MAX_BLOCK_ROWS * sequences * len(keys.mean) + _MAX_PROGRAM_ROWS
    pieces = piece_rows * (2 * values.width + 4)
    exact, mapped = rows * (query.itemsize * values.dim + 8), rows * (4 * keys.width + 4)
    # Wide values' pieces are merged into a second set, once the mapped queries have been freed.
    return exact + pieces + max(mapped, pieces)
