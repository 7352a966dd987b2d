"""`capture_only`: the model reads its exact cache, and a compressed one is scored beside it."""

import math

import torch
from vllm.forward_context import get_forward_context

from tq_kernels import Batch
from tq_vllm.score.step import CompressedLayer, LayerStep


class Shadow:
    """Runs after a layer's own backend, and leaves its output as it is."""

    def __init__(self, compressed: CompressedLayer, device: torch.device) -> None:
        self._compressed = compressed
        # The sums stay on the device, so that steps do not wait and CUDA graphs count too.
        self._sums = torch.zeros(2, dtype=torch.float64, device=device)

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, exact: torch.Tensor
    ) -> None:
        layer = self._compressed.layer
        if get_forward_context().attn_metadata is None:
            self._compressed.reserve_scratch()
            return
        key, value = layer.resolve_shared_kv(key, value)
        step = LayerStep(self._compressed)
        step.store_prefills(key, value)
        # A prefill reads its own chunk exactly, which would flatter the result.
        for part in step.split.on_codes:
            if part.is_decode:
                output = torch.empty_like(exact[part.rows])
                with layer.absorbed(query[part.rows], output) as (absorbed, result):
                    step.attend_to_codes([part], absorbed, key, value, result)
                self._add_errors(output, exact[part.rows], part.batch)
        step.finish()

    def _add_errors(self, output: torch.Tensor, exact: torch.Tensor, batch: Batch) -> None:
        wanted = exact.flatten(1).float()
        errors = (output.flatten(1) - wanted).square().sum(1) / wanted.square().sum(1)
        is_real = torch.arange(len(errors), device=errors.device) < batch.query_starts[-1]
        is_real &= wanted.any(1)
        self._sums += torch.stack([errors.where(is_real, 0).sum(), is_real.sum()])

    @torch.inference_mode()
    def reset(self) -> None:
        self._sums.zero_()

    def report(self) -> dict[str, float]:
        """Returns the `tokens` decoded so far, and their root mean square relative `error`."""
        squares, tokens = self._sums.tolist()
        return {"tokens": int(tokens), "error": math.sqrt(squares / max(1, tokens))}
