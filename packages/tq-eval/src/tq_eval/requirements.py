"""Optional dependencies, checked before any work starts."""

import importlib.util
import os

from tq_eval.errors import UserError


def require(module: str, extra: str) -> None:
    if not importlib.util.find_spec(module):
        raise UserError(
            f"this needs {module}; from the repository, run: "
            f'uv pip install "packages/tq-eval[{extra}]"'
        )


def require_vllm() -> None:
    import torch

    for module in "vllm", "tq_vllm":
        require(module, "vllm")
    if not torch.cuda.device_count() and os.environ.get("TQ_VLLM_CPU") != "1":
        raise UserError("vLLM needs a GPU; set TQ_VLLM_CPU=1 to try it, slowly, on the CPU")
