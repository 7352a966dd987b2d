"""The GPU model runner under Triton's interpreter, with none of the wheel's native kernels."""

import contextlib
from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform

from tq_cache import UsageError

_DEFAULT_CACHE_BYTES = 2 << 30


class InterpretedCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        pass

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from tq_vllm.cpu.dense import DenseBackend, DenseMlaBackend

        backend = DenseMlaBackend if attn_selector_config.use_mla else DenseBackend
        if reasons := backend.validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        ):
            raise UsageError(f"TQ_VLLM_CPU=1 cannot run this attention: {', '.join(reasons)}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """Chooses the block size as vLLM does on a GPU."""
        Platform.update_block_size_for_backend.__func__(cls, vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        from tq_vllm import host

        parallel, cache = vllm_config.parallel_config, vllm_config.cache_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "tq_vllm.cpu.worker.InterpretedCpuWorker"
        if vllm_config.compilation_config.mode == CompilationMode.VLLM_COMPILE:
            vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        # The base class moves a lone worker to its own process only in order to pin its threads,
        # and restricts MLA only for its own kernels. Neither applies here.
        executor, model = parallel.distributed_executor_backend, vllm_config.model_config
        is_mla = model is not None and model.use_mla
        with host.without_model_config(vllm_config) if is_mla else contextlib.nullcontext():
            super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = executor
        if cache.kv_cache_memory_bytes is None:
            cache.kv_cache_memory_bytes = _DEFAULT_CACHE_BYTES
