"""Attention masks. The kernels apply causality, padding and sliding windows without one."""

from types import FunctionType
from typing import Any, TypeGuard

import torch
from transformers.masking_utils import (
    causal_mask_function,
    sdpa_mask,
    sliding_window_causal_mask_function,
)


def make_mask(
    mask_function: Any = causal_mask_function, local_size: int | None = None, **arguments: Any
) -> torch.Tensor | None:
    """Returns None for a causal mask, and for a sliding window an empty tensor of that width.

    Models slice and move their masks, which leaves that width alone. Any other rule is spelled out,
    as bool `[batch, 1, new tokens, all tokens]`.
    """
    if mask_function is causal_mask_function:
        return None
    if local_size and _same(mask_function, sliding_window_causal_mask_function(local_size)):
        return torch.empty(0, 1, 1, local_size, dtype=torch.bool)
    arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return sdpa_mask(mask_function=mask_function, **arguments)


def is_spelled_out(mask: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    return mask is not None and mask.numel() > 0


def sliding_window(mask: torch.Tensor | None) -> int | None:
    """Returns the window of a mask that `make_mask` did not spell out."""
    return None if mask is None else mask.shape[-1]


def causal_band(queries: int, keys: int, width: int, device: torch.device) -> torch.Tensor:
    """Returns a `[queries, keys]` mask.

    The queries are the last keys, and each sees `width` keys.
    """
    everything = torch.ones(queries, keys, dtype=torch.bool, device=device)
    return everything.tril_(keys - queries).triu_(keys - queries - width + 1)


def _same(a: Any, b: Any) -> bool:
    """Returns whether two closures have the same code and equal contents."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        contents = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (a, b))
        return a.__code__ is b.__code__ and _same(*contents)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return type(a) is type(b) and a == b
