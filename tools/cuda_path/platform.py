"""vLLM's CUDA platform, with its tensors in host memory."""

from typing import Any

import torch
from vllm.platforms.cuda import NonNvmlCudaPlatform


class HostCudaPlatform(NonNvmlCudaPlatform):
    """The choice of worker, attention backends, graph modes and other defaults is inherited."""

    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """Activations and other small layers run in PyTorch, as they do in a compiled model.

        In a model that vLLM does not compile, they would be CUDA kernels.
        """
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: Any) -> Any:
        """The same goes for norms and rotary embeddings."""
        # vLLM's configuration classes cannot be imported until there is a platform.
        from vllm.config.kernel import IrOpPriorityConfig

        return IrOpPriorityConfig.with_default(["native"])

    @classmethod
    def device_count(cls) -> int:
        return 1

    @classmethod
    def current_device(cls) -> torch.device:
        return torch.device("cpu")

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def is_confidential_compute(cls) -> bool:
        return False

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        """PyTorch keeps no statistics for host memory."""
        return 0

    @classmethod
    def graph_pool_handle(cls) -> tuple[int, int]:
        """A recorded graph keeps its own tensors, so this names no real pool."""
        return 0, 1

    @classmethod
    def is_arch_support_pdl(cls) -> bool:
        """Programmatic dependent launch needs inline PTX, which Triton's interpreter lacks."""
        return False

    @classmethod
    def support_deep_gemm(cls) -> bool:
        """DeepGEMM compiles CUDA code at start-up."""
        return False
