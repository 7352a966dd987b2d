"""Runs one sequence through a transformers model, a step at a time."""

import time
from collections.abc import Iterator
from typing import Any

import torch


class Decoder:
    """Feeds tokens into a cache. `logits` is the float32 prediction of the next token."""

    def __init__(self, model: Any, cache: Any) -> None:
        # This imports Triton, which vLLM's CPU platform must be the first to do.
        from tq_cache.hf.routing import cache_keyword

        self._model, self.cache = model, cache
        self._keyword = cache_keyword(model)
        self.logits = torch.empty(0)

    @torch.no_grad()
    def feed(self, ids: torch.Tensor) -> float:
        """Runs one forward pass over `ids`, and returns the seconds that it took."""
        started = time.perf_counter()
        arguments = {self._keyword: self.cache, "logits_to_keep": 1}
        logits = self._model(ids[None].to(self._model.device), **arguments).logits
        self.logits = logits[0, -1].float().cpu()
        return time.perf_counter() - started

    def generate(self, count: int) -> Iterator[int]:
        """Yields `count` greedy tokens, feeding each one back."""
        for _ in range(count):
            token = self.logits.argmax(0, keepdim=True)
            yield int(token)
            self.feed(token)
