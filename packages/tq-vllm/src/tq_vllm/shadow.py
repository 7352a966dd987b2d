"""`capture_only`: the model reads its exact cache, and a compressed one is scored beside it."""

import math

import torch

from tq_vllm.compressor import Compressor


class Shadow:
    """Runs after a layer's own backend, and leaves its output as it is."""

    def __init__(self, compressor: Compressor, device: torch.device) -> None:
        self._compressor = compressor
        # Summed on the device, so that steps do not wait and CUDA graphs count too.
        self._sums = torch.zeros(2, dtype=torch.float64, device=device)

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, exact: torch.Tensor
    ) -> None:
        output = torch.empty_like(exact)
        if (parts := self._compressor.parts()) is None:
            self._compressor(query, key, value, output)
            return
        # A prefill reads its own chunk exactly, which would flatter the result.
        decodes = [part for part in parts if part.decodes]
        self._compressor.attend(query, key, value, output, parts, decodes)
        for rows, batch, *_ in decodes:
            wanted = exact[rows].flatten(1).float()
            errors = (output[rows].flatten(1) - wanted).square().sum(1) / wanted.square().sum(1)
            real = torch.arange(len(errors), device=errors.device) < batch.query_starts[-1]
            real &= wanted.any(1)
            self._sums += torch.stack([errors.where(real, 0).sum(), real.sum()])

    @torch.inference_mode()
    def reset(self) -> None:
        self._sums.zero_()

    def report(self) -> dict[str, float]:
        """The `tokens` decoded so far, and the root mean square of their relative `error`."""
        squares, tokens = self._sums.tolist()
        return {"tokens": int(tokens), "error": math.sqrt(squares / max(1, tokens))}
