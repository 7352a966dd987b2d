"""Makes transformers caches by name, and measures their memory."""

from typing import Any

import torch
from transformers import Cache, DynamicCache

from tq_cache.hf import TurboQuantCache
from tq_eval.cache_names import EXACT, FP8


class _Fp8Cache(DynamicCache):
    """Simulates vLLM's default FP8 format, E4M3 with a scale of one, by rounding on the way in."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        limit = torch.finfo(torch.float8_e4m3fn).max
        rounded = (
            x.clamp(-limit, limit).to(torch.float8_e4m3fn).to(x.dtype)
            for x in (key_states, value_states)
        )
        return super().update(*rounded, *args, **kwargs)


def make_cache(name: str, model: Any, tokenizer: Any) -> Cache:
    """Returns an empty cache. `name` is `EXACT`, `FP8` or the name of a preset."""
    if name == EXACT:
        return DynamicCache(config=model.config)
    if name == FP8:
        return _Fp8Cache(config=model.config)
    return TurboQuantCache(model, name, tokenizer=tokenizer)


def held_bytes(cache: Cache) -> int:
    """Returns the cache's size, with recurrent states. Simulated FP8 counts one byte an element."""
    if isinstance(cache, TurboQuantCache):
        return cache.nbytes
    total = 0
    for layer in cache.layers:
        for side in "keys", "values":
            if (held := getattr(layer, side, None)) is not None:
                total += held.numel() if isinstance(cache, _Fp8Cache) else held.nbytes
        for kind in "conv_states", "recurrent_states":
            total += sum(x.nbytes for x in getattr(layer, kind, {}).values() if x is not None)
    return total
