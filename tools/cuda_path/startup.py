"""The steps of an engine's start-up that name a CUDA device, or need one, or need a network."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from vllm.compilation import backends
from vllm.compilation.compiler_interface import EagerAdaptor
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins
from vllm.utils import extensible_tensor, flashinfer
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import gpu_worker

from cuda_path.driver import virtual_memory
from cuda_path.patching import do_nothing, replace


class _HostForCuda(TorchFunctionMode):
    """Within this, `torch.device("cuda:0")` gives the CPU."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.device and result.type == "cuda":
            return torch.device("cpu")
        return result


def _initialize_device_on_host() -> None:
    """The worker insists on the device type "cuda". It and the process groups then name one."""
    usual = gpu_worker.Worker.init_device

    def init_device(worker: Any) -> None:
        with mock.patch.object(worker.device_config, "device_type", "cuda"), _HostForCuda():
            usual(worker)

    replace(gpu_worker.Worker, init_device=init_device)


def _extend_cache_on_host() -> None:
    """The extensible KV cache gets its memory from `driver`. It too insists on a CUDA device."""
    usual = extensible_tensor.ExtensibleTensor.__init__

    def initialize(tensor: Any, max_num_bytes: int, device: Any = None, **kwargs: Any) -> None:
        usual(tensor, max_num_bytes, torch.device("cuda:0"), **kwargs)

    replace(extensible_tensor.ExtensibleTensor, __init__=initialize, device=torch.device("cpu"))
    replace(extensible_tensor, get_vmm_driver=lambda: virtual_memory)
    # Its probe gives up as soon as PyTorch reports no accelerator.
    replace(gpu_worker, vmm_unavailable_reason=do_nothing)


def _prefill_with_flash_attention() -> None:
    """TurboQuant picks it for tensors on a CUDA device. Asking for it rules out a fallback too."""
    load_general_plugins()
    from tq_vllm.checks import prefill_engine
    from tq_vllm.score import engines

    replace(engines, prefill_engine=lambda config: prefill_engine(config) or "FlashAttention")


def install() -> None:
    _initialize_device_on_host()
    _extend_cache_on_host()
    _prefill_with_flash_attention()
    # The real function sends a request to an outside host.
    replace(flashinfer, has_nvidia_artifactory=lambda: False)
    # vLLM inspects a model's class in a child process, which would have none of the stand-ins.
    replace(registry, _run_in_subprocess=lambda inspect: inspect())
    # Dynamo still traces the model and vLLM still splits it, but the pieces run as traced.
    # Inductor would generate C++ for them, whose calls a graph could not record.
    replace(backends, make_compiler=lambda *args, **kwargs: EagerAdaptor())
    # The launcher of the top-k kernel asserts a CUDA tensor. vLLM has a PyTorch version beside it.
    replace(topk_topp_sampler, HAS_TRITON=False)
