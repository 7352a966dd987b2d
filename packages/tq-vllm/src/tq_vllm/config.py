"""The plugin's options, and the start-up checks of everything else on the command line."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger

from tq_cache import Preset, UsageError, get_preset, sample
from tq_cache.presets import OPTIONS
from tq_kernels import PAGE_TOKENS
from tq_vllm import host

logger = init_logger("vllm.turboquant")

_WORKERS = {
    "vllm.v1.worker.gpu_worker.Worker": "tq_vllm.worker.GpuWorker",
    "tq_vllm.cpu.worker.InterpretedCpuWorker": "tq_vllm.cpu.worker.CpuWorker",
}
_CHOICES = {"mode": ("hybrid", "capture_only", "off"), "skip_dtype": ("auto", "fp8")}
_PREFILL_ENGINES = {
    "FLASH_ATTN": "FlashAttention",
    "FLASH_ATTN_MLA": "FlashAttention",
    "FLASHINFER": "FlashInfer",
    "FLASHINFER_MLA": "FlashInfer",
    "TRITON_ATTN": "TurboQuant",
    "TRITON_MLA": "TurboQuant",
}
_CACHE_FUSIONS = (
    "fuse_attn_quant",
    "fuse_qk_norm_rope_kvcache",
    "fuse_rope_kvcache",
    "fuse_rope_kvcache_cat_mla",
)
"""Compiler passes that write the cache in vLLM's own format, or quantize attention's output."""

_ANOTHER_DTYPE = "Use another --kv-cache-dtype for this model"


class Options(NamedTuple):
    preset: Preset
    profile: str | None
    mode: str
    skip_dtype: str


def read_options(config: VllmConfig) -> Options:
    """From `--additional-config '{"turboquant": {...}}'`."""
    given = config.additional_config.get("turboquant", {})
    if not isinstance(given, dict):
        raise UsageError(f'"turboquant" in --additional-config must be an object, not {given!r}')
    known = (*OPTIONS, "profile", *_CHOICES)
    if unknown := sorted(given.keys() - known):
        raise UsageError(f"unknown option {unknown[0]!r}; TurboQuant's are {', '.join(known)}")
    options = dict(given)
    profile = options.pop("profile", None)
    if not isinstance(profile, str | None):
        raise UsageError(f"the TurboQuant profile must be a path, not {profile!r}")
    chosen = {name: options.pop(name, choices[0]) for name, choices in _CHOICES.items()}
    for name, value in chosen.items():
        if value not in _CHOICES[name]:
            raise UsageError(f"{name} must be one of {', '.join(_CHOICES[name])}, not {value!r}")
    preset = host.preset_name(config)
    assert preset is not None
    flagged = [int(n) for n in config.cache_config.kv_cache_dtype_skip_layers if n.isdecimal()]
    options["skip_layers"] = [*get_preset(preset, **options).skip_layers, *flagged]
    return Options(get_preset(preset, **options), profile, **chosen)


def unsupported(feature: str, remedy: str = _ANOTHER_DTYPE) -> UsageError:
    return UsageError(f"TurboQuant does not support {feature}. {remedy}.")


def prefill_engine(config: VllmConfig) -> str | None:
    """The engine that the command line asks for, if it asks."""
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
    """Settings that are true if given, and the flags that give them."""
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


def _check(config: VllmConfig, options: Options) -> None:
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


def _make_room_for_calibration(config: VllmConfig) -> None:
    """Sizes the model's buffers for a calibration pass, and leaves the steps as the user set them.

    Experts, recurrent layers, multimodal models and LoRA keep buffers of `max_num_batched_tokens`.
    """
    model, scheduler = config.model_config, config.scheduler_config
    has_buffers = config.lora_config or model.is_moe or model.is_hybrid or model.is_multimodal_model
    step_tokens = scheduler.max_num_batched_tokens
    pass_tokens = 2 * min(sample.PASSAGE_TOKENS, model.max_model_len)
    if has_buffers and step_tokens < pass_tokens:
        scheduled_tokens = scheduler.max_num_scheduled_tokens or step_tokens
        scheduler.max_num_scheduled_tokens = min(scheduled_tokens, step_tokens)
        scheduler.max_num_batched_tokens = pass_tokens


def configure(config: VllmConfig) -> None:
    """Refuse what is unsupported, and adjust the rest. vLLM may call it again on the result."""
    if config.model_config is None:
        return
    cache, parallel, options = config.cache_config, config.parallel_config, read_options(config)
    if options.mode == "off":
        logger.info_once("TurboQuant is off: the KV cache is not compressed")
        cache.cache_dtype = "auto"
        return
    _check(config, options)
    parallel.worker_cls = _WORKERS.get(parallel.worker_cls, parallel.worker_cls)
    if parallel.worker_cls not in _WORKERS.values():
        raise unsupported(
            f"the worker {parallel.worker_cls}",
            "Use an NVIDIA GPU and no --worker-cls, or set TQ_VLLM_CPU=1",
        )
    if options.mode == "capture_only":
        config.additional_config = config.additional_config | {host.SHADOW_KEY: options.preset.name}
        cache.cache_dtype = "auto"
    skipped = {*cache.kv_cache_dtype_skip_layers, *map(str, options.preset.skip_layers)}
    cache.kv_cache_dtype_skip_layers = sorted(skipped)
    if (draft := config.speculative_config) is not None and draft.kv_cache_dtype is None:
        draft.kv_cache_dtype = "auto"
    _make_room_for_calibration(config)
    for fusion in _CACHE_FUSIONS:
        setattr(config.compilation_config.pass_config, fusion, False)
    if cache.prefix_cache_retention_interval == 0 and not config.model_config.is_hybrid:
        # Sliding layers would keep only a prompt's end, and our hits stop a window short of it.
        cache.prefix_cache_retention_interval = None
