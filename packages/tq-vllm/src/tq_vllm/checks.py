"""Refuses the settings and models that TurboQuant does not support, before any engine starts."""

from collections.abc import Iterator
from typing import Any

from vllm import envs
from vllm.config import VllmConfig

from tq_cache import UsageError
from tq_kernels import PAGE_TOKENS
from tq_vllm.options import Options

_PREFILL_ENGINES = {
    "FLASH_ATTN": "FlashAttention",
    "FLASH_ATTN_MLA": "FlashAttention",
    "FLASHINFER": "FlashInfer",
    "FLASHINFER_MLA": "FlashInfer",
    "TRITON_ATTN": "TurboQuant",
    "TRITON_MLA": "TurboQuant",
}
_ANOTHER_DTYPE = "Use another --kv-cache-dtype for this model"


def unsupported(feature: str, remedy: str = _ANOTHER_DTYPE) -> UsageError:
    return UsageError(f"TurboQuant does not support {feature}. {remedy}.")


def prefill_engine(config: VllmConfig) -> str | None:
    """Returns the prefill engine that the command line asks for, or None if it names none."""
    attention = config.attention_config
    backend = (config.model_config.use_mla and attention.mla_prefill_backend) or attention.backend
    if backend is None:
        return None
    if backend.name not in _PREFILL_ENGINES:
        raise unsupported(
            f"--attention-backend {backend.name}",
            f"Remove that flag, or choose from {', '.join(_PREFILL_ENGINES)}",
        )
    return _PREFILL_ENGINES[backend.name]


def _conflicts(config: VllmConfig) -> Iterator[tuple[object, str]]:
    """Yields each unsupported setting, which is true if it was given, with its flag."""
    cache, parallel = config.cache_config, config.parallel_config
    yield config.attention_config.backend_per_kind, "--attention-config.backend_per_kind"
    yield cache.kv_sharing_fast_prefill, "--kv-sharing-fast-prefill"
    yield cache.prefix_match_unit, "--prefix-match-unit"
    yield config.weight_transfer_config, "--weight-transfer-config"
    yield (
        config.scheduler_config.disable_hybrid_kv_cache_manager,
        "--disable-hybrid-kv-cache-manager",
    )
    yield parallel.enable_dbo, "--enable-dbo"
    yield parallel.ubatch_size > 1, "--ubatch-size"
    yield parallel.enable_elastic_ep, "--enable-elastic-ep"
    yield parallel.decode_context_parallel_size > 1, "--decode-context-parallel-size"
    yield parallel.prefill_context_parallel_size > 1, "--prefill-context-parallel-size"


def _check_connector(config: VllmConfig) -> None:
    """Pages mean something only to the engine that wrote them, so they may not outlive it."""
    cache, transfer = config.cache_config, config.kv_transfer_config
    remedy = "Pages can be offloaded only to this engine's own memory: use --kv-offloading-size"
    if cache.kv_offloading_size is not None:
        if cache.kv_offloading_backend != "native":
            raise unsupported(f"--kv-offloading-backend {cache.kv_offloading_backend}", remedy)
        if envs.VLLM_USE_SIMPLE_KV_OFFLOAD:
            raise unsupported("VLLM_USE_SIMPLE_KV_OFFLOAD", "Unset it")
    elif transfer is not None and transfer.kv_connector != "OffloadingConnector":
        raise unsupported(f"the KV connector {transfer.kv_connector}", remedy)
    extra: dict[str, Any] = transfer.kv_connector_extra_config if transfer is not None else {}
    if (spec := extra.get("spec_name", "CPUOffloadingSpec")) != "CPUOffloadingSpec":
        raise unsupported(f"offloading with {spec}", remedy)


def check_config(config: VllmConfig, options: Options) -> None:
    model, cache = config.model_config, config.cache_config
    for given, flag in _conflicts(config):
        if given:
            raise unsupported(flag, "Remove that flag, or use another --kv-cache-dtype")
    for present, feature in (
        (model.is_attention_free, "models without attention"),
        (model.is_encoder_decoder, "encoder-decoder models"),
        (model.is_diffusion, "diffusion models"),
        (model.runner_type != "generate", "pooling models"),
        (model.supports_kv_cache_grouping, "models that plan their own KV cache"),
    ):
        if present:
            raise unsupported(feature)
    if model.is_mm_prefix_lm:
        raise unsupported(
            "attention that looks ahead within an image",
            "Add --language-model-only, or use another --kv-cache-dtype",
        )
    if cache.user_specified_block_size and cache.block_size % PAGE_TOKENS:
        raise unsupported(
            f"--block-size {cache.block_size}",
            f"Its pages hold {PAGE_TOKENS} tokens; remove that flag, or give a multiple",
        )
    if options.skip_dtype != "auto" and (model.use_mla or options.mode != "hybrid"):
        raise unsupported("skip_dtype with MLA or capture_only", "Remove that option")
    if options.mode == "hybrid":
        prefill_engine(config)
    _check_connector(config)
