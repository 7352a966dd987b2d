"""PyTorch implementations of the CUDA kernels in vLLM's wheel that the tested models reach.

They are registered for CPU tensors under the real operators' schemas, so vLLM's Python wrappers
and its FlashAttention backend run unchanged. Any other CUDA operator raises `NotImplementedError`.
"""

import importlib
import itertools
from types import SimpleNamespace
from typing import Any

import torch

from tq_cache.score.prefill import RaggedLengths, reference_engine
from tq_kernels import Scoring

_UNSUPPORTED_ATTENTION_ARGUMENTS = "k_new", "q_v", "seqused_q", "leftpad_k", "s_aux"


def _keys_and_values(call: SimpleNamespace, sequence: int) -> tuple[torch.Tensor, torch.Tensor]:
    if call.page_table is None:
        start, end = call.cu_seqlens_k[sequence : sequence + 2].tolist()
        return call.k[start:end], call.v[start:end]
    positions, block_size = torch.arange(int(call.seqused_k[sequence])), call.k.shape[1]
    slots = call.page_table[sequence, positions // block_size], positions % block_size
    return call.k[slots], call.v[slots]


def _flash_attention(*args: Any) -> tuple[torch.Tensor, ...]:
    """FlashAttention 3, over packed sequences or a paged cache."""
    schema = torch.ops._vllm_fa3_C.fwd.default._schema
    arguments = {argument.name: argument.default_value for argument in schema.arguments}
    call = SimpleNamespace(**arguments | dict(zip(arguments, args, strict=False)))
    for name in _UNSUPPORTED_ATTENTION_ARGUMENTS:
        if getattr(call, name) is not None:
            raise NotImplementedError(f"the harness's FlashAttention does not take {name}")

    tokens, heads, _ = call.q.shape
    output = call.q.new_empty(tokens, heads, call.v.shape[-1]) if call.out is None else call.out
    lse = torch.zeros(heads, tokens, dtype=torch.float32)
    window = call.window_size_left + 1 if call.window_size_left >= 0 else None
    scoring = Scoring(call.softmax_scale, window, call.softcap or None)
    for sequence, (start, end) in enumerate(itertools.pairwise(call.cu_seqlens_q.tolist())):
        keys, values = _keys_and_values(call, sequence)
        # A query that sees no key gets zeros. vLLM's padding and dummy runs have such queries.
        seeing = min(end - start, len(keys)) if call.is_causal or not len(keys) else end - start
        output[start : end - seeing] = 0
        if seeing:
            rows, ragged = (
                slice(end - seeing, end),
                RaggedLengths((seeing,), (len(keys),), call.is_causal),
            )
            output[rows], row_lse = reference_engine(call.q[rows], keys, values, ragged, scoring)
            lse[:, rows] = row_lse.T
    return output, lse, lse.new_empty(0), lse.new_empty(0)


def _scheduler_metadata(*_: Any) -> torch.Tensor:
    """The real kernel's division of work, which `_flash_attention` does not need."""
    return torch.zeros(1, dtype=torch.int32)


def _reshape_and_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    *_: Any,
) -> None:
    """Write an uncompressed layer's tokens, such as a draft model's. Negative slots are padding."""
    (rows,), block_size = torch.where(slot_mapping >= 0), key_cache.shape[1]
    slots = slot_mapping[rows] // block_size, slot_mapping[rows] % block_size
    key_cache[slots], value_cache[slots] = key[rows], value[rows]


def _weak_reference(tensor: torch.Tensor) -> torch.Tensor:
    """A recorded graph keeps its tensors alive anyway, so an ordinary alias will do."""
    return tensor.detach()


def install() -> None:
    importlib.import_module("vllm.vllm_flash_attn")
    for name, implementation in {
        "_vllm_fa3_C::fwd": _flash_attention,
        "_vllm_fa3_C::get_scheduler_metadata": _scheduler_metadata,
        "_C_cache_ops::reshape_and_cache_flash": _reshape_and_cache,
        "_C::weak_ref_tensor": _weak_reference,
    }.items():
        torch.library.impl(name, "cpu", implementation)
