"""Adjusts vLLM's configuration to a compressed cache, before any engine starts."""

from vllm.config import VllmConfig

from tq_cache.capture import sample
from tq_vllm.checks import check_config, unsupported
from tq_vllm.log import logger
from tq_vllm.options import SHADOW_KEY, read_options

_WORKERS = {
    "vllm.v1.worker.gpu_worker.Worker": "tq_vllm.worker.GpuWorker",
    "tq_vllm.cpu.worker.InterpretedCpuWorker": "tq_vllm.cpu.worker.CpuWorker",
}


def configure(config: VllmConfig) -> None:
    """Refuses what is unsupported, and adjusts the rest. vLLM may call it again on the result."""
    if config.model_config is None:
        return
    cache, options = config.cache_config, read_options(config)
    if options.mode == "off":
        logger.info_once("TurboQuant is off: the KV cache is not compressed")
        cache.cache_dtype = "auto"
        return
    check_config(config, options)
    _choose_worker(config)
    if options.mode == "capture_only":
        config.additional_config = config.additional_config | {SHADOW_KEY: options.preset.name}
        cache.cache_dtype = "auto"
    skipped = {*cache.kv_cache_dtype_skip_layers, *map(str, options.preset.skip_layers)}
    cache.kv_cache_dtype_skip_layers = sorted(skipped)
    if (draft := config.speculative_config) is not None and draft.kv_cache_dtype is None:
        draft.kv_cache_dtype = "auto"
    _make_room_for_calibration(config)
    _disable_cache_fusions(config)
    if cache.prefix_cache_retention_interval == 0 and not config.model_config.is_hybrid:
        # Sliding layers would keep only a prompt's end, and our hits stop a window short of it.
        cache.prefix_cache_retention_interval = None


def _choose_worker(config: VllmConfig) -> None:
    parallel = config.parallel_config
    parallel.worker_cls = _WORKERS.get(parallel.worker_cls, parallel.worker_cls)
    if parallel.worker_cls not in _WORKERS.values():
        raise unsupported(
            f"the worker {parallel.worker_cls}",
            "Use an NVIDIA GPU and no --worker-cls, or set TQ_VLLM_CPU=1",
        )


def _disable_cache_fusions(config: VllmConfig) -> None:
    """These compiler passes write the cache in vLLM's format, or quantize attention's output."""
    passes = config.compilation_config.pass_config
    passes.fuse_attn_quant = False
    passes.fuse_qk_norm_rope_kvcache = False
    passes.fuse_rope_kvcache = False
    passes.fuse_rope_kvcache_cat_mla = False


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
