"""vLLM's CPU worker, less its native calls."""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker

from tq_vllm import host
from tq_vllm.worker import GpuWorker


class InterpretedCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        host.supply_cpu_operators()
        super().__init__(*args, **kwargs)


class CpuWorker(GpuWorker, InterpretedCpuWorker):
    pass
