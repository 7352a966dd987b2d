"""The plugin's options, and the start-up checks of everything else on the command line."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm.config import VllmConfig

from tq_cache import Preset, get_preset
from tq_kernels import PAGE_TOKENS

_WORKERS = {
    "vllm.v1.worker.gpu_worker.Worker": "tq_vllm.worker.GpuWorker",
    "tq_vllm.cpu.worker.InterpretedCpuWorker": "tq_vllm.cpu.worker.CpuWorker",
}
_ANOTHER_DTYPE = "Use another --kv-cache-dtype for this model"


class Options(NamedTuple):
    preset: Preset
    profile: str | None


def read_options(config: VllmConfig) -> Options:
    """From `--additional-config '{"turboquant": {...}}'`."""
    given = config.additional_config.get("turboquant", {})
    if not isinstance(given, dict):
        raise ValueError(f'"turboquant" in --additional-config must be an object, not {given!r}')
    options = dict(given)
    profile = options.pop("profile", None)
    if not isinstance(profile, str | None):
        raise ValueError(f"the TurboQuant profile must be a path, not {profile!r}")
    return Options(get_preset(config.cache_config.cache_dtype, **options), profile)


def unsupported(feature: str, remedy: str = _ANOTHER_DTYPE) -> ValueError:
    return ValueError(f"TurboQuant does not support {feature}. {remedy}.")


def _conflicts(config: VllmConfig) -> Iterator[tuple[object, str]]:
    """Settings that are true if given, and the flags that give them."""
    cache, parallel, attention = (
        config.cache_config,
        config.parallel_config,
        config.attention_config,
    )
    yield attention.backend or attention.backend_per_kind, "--attention-backend"
    yield cache.kv_offloading_size, "--kv-offloading-size"
    yield config.kv_transfer_config, "--kv-transfer-config"
    yield config.lora_config, "--enable-lora"
    yield (
        config.scheduler_config.disable_hybrid_kv_cache_manager,
        "--disable-hybrid-kv-cache-manager",
    )
    yield config.speculative_config, "--speculative-config"
    yield parallel.tensor_parallel_size > 1, "--tensor-parallel-size"
    yield parallel.pipeline_parallel_size > 1, "--pipeline-parallel-size"
    yield parallel.data_parallel_size > 1, "--data-parallel-size"
    yield parallel.prefill_context_parallel_size > 1, "--prefill-context-parallel-size"


def configure(config: VllmConfig) -> None:
    """Refuse what is unsupported, and have the worker calibrate once it has loaded the model."""
    if (model := config.model_config) is None:
        return
    flagged = config.cache_config.kv_cache_dtype_skip_layers
    skipped = {*flagged, *map(str, read_options(config).preset.skip_layers)}
    config.cache_config.kv_cache_dtype_skip_layers = sorted(skipped)
    for given, flag in _conflicts(config):
        if given:
            raise unsupported(flag, "Remove that flag, or use another --kv-cache-dtype")
    for present, feature in (
        (model.use_mla, "multi-head latent attention (MLA)"),
        (model.is_hybrid or model.is_attention_free, "models with recurrent layers"),
        (model.is_encoder_decoder, "encoder-decoder models"),
        (model.is_multimodal_model, "multimodal models"),
        (model.runner_type != "generate", "pooling models"),
    ):
        if present:
            raise unsupported(feature)
    parallel = config.parallel_config
    parallel.worker_cls = _WORKERS.get(parallel.worker_cls, parallel.worker_cls)
    if parallel.worker_cls not in _WORKERS.values():
        raise unsupported(
            f"the worker {parallel.worker_cls}",
            "Use an NVIDIA GPU and no --worker-cls, or set TQ_VLLM_CPU=1",
        )


def select_backend(selector: Any) -> str:
    """Refuse a layer that the backend does not declare support for."""
    from tq_vllm.backend import TurboQuantBackend

    if selector.block_size not in (None, PAGE_TOKENS):
        raise unsupported(
            f"--block-size {selector.block_size}",
            f"Its pages hold {PAGE_TOKENS} tokens; remove that flag",
        )
    if reasons := TurboQuantBackend.validate_configuration(
        device_capability=None, **selector._asdict()
    ):
        raise unsupported(f"this model's attention ({', '.join(reasons)})")
    return ".".join(TurboQuantBackend.full_cls_name())
