"""vLLM's CPU worker, less the one native call that it makes at start-up."""

from typing import Any

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from tq_vllm.worker import GpuWorker


class InterpretedCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # It binds memory to a NUMA node, and only CPU builds of vLLM have it.
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # type: ignore[attr-defined]
        super().__init__(*args, **kwargs)


class CpuWorker(InterpretedCpuWorker, GpuWorker):
    pass
