"""The caches under comparison, by name."""

from typing import Any

import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from tq_cache.hf import TurboQuantCache

EXACT, FP8 = "exact", "fp8"

_E4M3 = torch.float8_e4m3fn


class _Fp8Layer(DynamicLayer):
    """vLLM's default FP8 format, E4M3 with a scale of one, but widened before every attention."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        limit = torch.finfo(_E4M3).max
        narrow = (x.clamp(-limit, limit).to(_E4M3) for x in (key_states, value_states))
        keys, values = super().update(*(x.view(torch.uint8) for x in narrow))
        return _widen(keys, key_states.dtype), _widen(values, value_states.dtype)


def _widen(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if codes.is_cuda:
        return codes.view(_E4M3).to(dtype)
    # PyTorch's CPU cast is scalar. Shifted into place, the bits are a float16 256 times smaller.
    halves = (codes.view(torch.int8).short() << 7).bitwise_and_(~0x4000).view(torch.float16)
    return halves.to(dtype).mul_(256)


def make_cache(name: str, model: Any, tokenizer: Any) -> Cache:
    """`name` is `EXACT`, `FP8` or a preset."""
    if name == EXACT:
        return DynamicCache(config=model.config)
    if name == FP8:
        return Cache(layer_class_to_replicate=_Fp8Layer)
    return TurboQuantCache(model, name, tokenizer=tokenizer)


def held_bytes(cache: Cache) -> int:
    if isinstance(cache, TurboQuantCache):
        return cache.nbytes
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
