"""Drive a model through a cache the way a server does: prefill in chunks, then token by token."""

import time
from collections.abc import Iterator
from typing import Any

import torch

PREFILL_CHUNK = 512


class Decoder:
    """One sequence. `logits` is the float32 prediction after all that has been fed."""

    def __init__(self, model: Any, cache: Any) -> None:
        # This imports Triton, which vLLM's CPU platform must be the first to do.
        from tq_cache.hf.routing import cache_keyword

        self._model, self.cache = model, cache
        self._keyword = cache_keyword(model)
        self.logits = torch.empty(0)

    @torch.no_grad()
    def feed(self, ids: torch.Tensor) -> float:
        """Returns the seconds that it took."""
        started = time.perf_counter()
        arguments = {self._keyword: self.cache, "logits_to_keep": 1}
        logits = self._model(ids[None].to(self._model.device), **arguments).logits
        self.logits = logits[0, -1].float().cpu()
        return time.perf_counter() - started

    def generate(self, count: int) -> Iterator[int]:
        for _ in range(count):
            token = self.logits.argmax(0, keepdim=True)
            yield int(token)
            self.feed(token)


def divergences(exact: torch.Tensor, other: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each step's KL(exact || other) in nats and top-1 agreement, from `[steps, vocab]` logits."""
    p, q = exact.double().log_softmax(-1), other.double().log_softmax(-1)
    kl = torch.where(p.isfinite(), p.exp() * (p - q), 0).sum(-1)
    return kl, (p.argmax(-1) == q.argmax(-1)).double()
