"""Send a model's attention to us for one forward pass, and leave it as it was afterwards.

transformers chooses attention by a name in the model's config, never by the cache. So the decoder's
`forward` is wrapped: when its cache is ours, the name is switched until the call returns.
"""

import abc
import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

_NAME = "turboquant"
_UNSUPPORTED_ARGUMENTS = {
    "sliding_window": "sliding-window attention",
    "softcap": "soft-capped attention",
    "s_aux": "learned attention sinks",
    "position_bias": "attention biases",
    "dropout": "attention dropout (call model.eval())",
}

# The config is shared state, so threads take turns at a decoder that has been wrapped.
_turns: weakref.WeakKeyDictionary[torch.nn.Module, threading.RLock] = weakref.WeakKeyDictionary()

Attend = Callable[[torch.nn.Module, torch.Tensor, torch.Tensor, torch.Tensor, float], torch.Tensor]
"""Takes the attention module, `[batch, heads, tokens, dim]` query, key and value, and the scale.
Returns `[batch, tokens, heads, dim]`."""


class RoutedCache(abc.ABC):
    @abc.abstractmethod
    def step(
        self, decoder: torch.nn.Module, attention_mask: Any
    ) -> contextlib.AbstractContextManager[Attend]:
        """Spans one forward pass, and gives the attention function for it."""


def unsupported(feature: str) -> ValueError:
    return ValueError(f"TurboQuantCache does not support {feature}; use DynamicCache instead")


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    turboquant: Attend | None = None,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    for name, feature in _UNSUPPORTED_ARGUMENTS.items():
        if isinstance(given := arguments.get(name), torch.Tensor) or given:
            raise unsupported(feature)
    if attention_mask is not None or not getattr(module, "is_causal", True):
        raise unsupported("masks other than causal ones with padding")
    if turboquant is None:
        raise unsupported(f"{type(module).__name__}, which is not passed the model's arguments")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return turboquant(module, query, key, value, scale), None


def _mask(mask_function: Any = causal_mask_function, **_: Any) -> torch.Tensor | None:
    """Causality and padding need no tensor. Anything else gets one that `_attention` refuses."""
    return None if mask_function is causal_mask_function else torch.zeros(1, 1, 1, 1)


@contextlib.contextmanager
def routed(decoder: torch.nn.Module) -> Iterator[None]:
    """Inside, `decoder(..., turboquant=attend)` calls `attend` in every layer."""
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    config: Any = decoder.config
    with _turns.setdefault(decoder, threading.RLock()):
        usual = config._attn_implementation
        try:
            config._attn_implementation = _NAME
            yield
        finally:
            config._attn_implementation = usual


def _forward(decoder: torch.nn.Module, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original(*args, **kwargs)
    cache = next((x for x in (*args, *kwargs.values()) if isinstance(x, RoutedCache)), None)
    if cache is None or "turboquant" in kwargs:
        with _turns.setdefault(decoder, threading.RLock()):
            return original(*args, **kwargs)
    given = inspect.signature(original).bind_partial(*args).arguments if args else {}
    mask = kwargs.get("attention_mask", given.get("attention_mask"))
    with routed(decoder), cache.step(decoder, mask) as attend:
        return original(*args, **kwargs, turboquant=attend)


def wrap_forward(decoder: torch.nn.Module) -> None:
    """Idempotent. A partial, unlike a closure, follows its module through `copy.deepcopy`."""
    if getattr(decoder.forward, "func", None) is not _forward:
        wrapper = functools.partial(_forward, decoder, decoder.forward)
        decoder.forward = functools.update_wrapper(wrapper, decoder.forward)
