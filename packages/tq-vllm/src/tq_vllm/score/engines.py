"""FlashAttention and FlashInfer as prefill engines, and the choice between them and our kernel."""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d

from tq_cache.score.prefill import Pair, Prefill, PrefillEngine, RaggedLengths, check_engine
from tq_kernels import Scoring
from tq_vllm.checks import prefill_engine, unsupported
from tq_vllm.layers import VllmLayer
from tq_vllm.log import logger
from tq_vllm.options import read_options

_WORKSPACE_BYTES = 128 << 20
"""FlashInfer's documentation advises this size."""

_KEPT_PLANS = 8


def _starts(counts: tuple[int, ...]) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)


class FlashAttention:
    """Runs the build of FlashAttention that ships with vLLM."""

    def __init__(self, device: torch.device) -> None:
        from vllm.v1.attention.backends.fa_utils import get_flash_attn_version
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        self._attend, self._version = flash_attn_varlen_func, get_flash_attn_version()
        self._starts = functools.lru_cache(lambda n: async_tensor_h2d(_starts(n), device))

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        ragged: RaggedLengths,
        scoring: Scoring,
    ) -> Pair:
        dim, window = v.shape[-1], scoring.sliding_window
        if dim < k.shape[-1] and (self._version == 2 or (k.shape[-1], dim) != (192, 128)):
            v = torch.nn.functional.pad(v, (0, k.shape[-1] - dim))
        output, lse = self._attend(
            q,
            k,
            v,
            max_seqlen_q=max(ragged.queries),
            cu_seqlens_q=self._starts(ragged.queries),
            max_seqlen_k=max(ragged.keys),
            cu_seqlens_k=self._starts(ragged.keys),
            softmax_scale=scoring.scale,
            causal=ragged.causal,
            window_size=[window - 1, 0] if window else None,
            softcap=scoring.soft_cap or 0.0,
            return_softmax_lse=True,
            fa_version=self._version,
        )
        return output[..., :dim], lse.T


class FlashInfer:
    """Runs FlashInfer's ragged prefill. A step's layers need the same few plans, which it keeps."""

    def __init__(self, device: torch.device) -> None:
        from flashinfer import BatchPrefillWithRaggedKVCacheWrapper

        workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        event = torch.get_device_module(device).Event
        self._plans: OrderedDict[object, tuple[Any, Any]] = OrderedDict(
            (unused, (BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD"), event()))
            for unused in range(_KEPT_PLANS)
        )

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        ragged: RaggedLengths,
        scoring: Scoring,
    ) -> Pair:
        settings = {
            "num_qo_heads": q.shape[1],
            "num_kv_heads": k.shape[1],
            "head_dim_qk": k.shape[2],
            "head_dim_vo": v.shape[2],
            "causal": ragged.causal,
            "window_left": (scoring.sliding_window or 0) - 1,
            "logits_soft_cap": scoring.soft_cap,
            "sm_scale": scoring.scale,
            "q_data_type": q.dtype,
        }
        plan = (ragged, *settings.values())
        if plan not in self._plans:
            _, (wrapper, sent) = self._plans.popitem(last=False)
            # Planning overwrites pinned memory that the device may not have read yet.
            sent.synchronize()
            wrapper.plan(_starts(ragged.queries), _starts(ragged.keys), **settings)
            sent.record()
            self._plans[plan] = wrapper, sent
        self._plans.move_to_end(plan)
        return self._plans[plan][0].run(q, k, v, return_lse=True, lse_base="ln", lse_layout="NH")


ENGINES: dict[str, Callable[[torch.device], PrefillEngine]] = {
    "FlashAttention": FlashAttention,
    "FlashInfer": FlashInfer,
}


def choose_prefills(
    config: VllmConfig, layers: Collection[VllmLayer], device: torch.device
) -> tuple[dict[int, Prefill], str]:
    """Returns the prefill of each layer that uses an engine, and the engine's name.

    An engine is tried on the layers' shapes first. One that was asked for and fails is refused.
    """
    if read_options(config).mode == "capture_only":
        return {}, "the usual backend"
    asked = prefill_engine(config)
    name = asked or ("FlashAttention" if device.type == "cuda" else "TurboQuant")
    if name not in ENGINES:
        return {}, name
    try:
        if config.lora_config and config.model_config.use_mla:
            raise ValueError("it cannot apply LoRA to MLA's history")
        engine = ENGINES[name](device)
        for layer in _one_of_each_kind(layers):
            query, key, value = layer.blank_token(device)
            check_engine(engine, query, *layer.expand(key, value), layer.scoring)
    except Exception as error:  # Imports, compilers and kernels each raise their own kind.
        if asked:
            raise unsupported(
                f"{name} for this model on this device ({error})", "Remove --attention-backend"
            ) from error
        logger.warning("TurboQuant prefills with its own kernel, as %s cannot: %s", name, error)
        return {}, "TurboQuant"
    return {layer.number: Prefill(engine, layer.scoring, layer.expand) for layer in layers}, name


def _one_of_each_kind(layers: Iterable[VllmLayer]) -> Iterable[VllmLayer]:
    """Keeps one layer for each shape, dtype and soft cap, which is all that the check reads."""
    return {(x.shape, x.module.act_dtype, x.scoring.soft_cap): x for x in layers}.values()
