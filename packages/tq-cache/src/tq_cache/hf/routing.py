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
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from tq_cache.hf.masks import make_mask

_NAME = "turboquant"
_UNSUPPORTED_ARGUMENTS = {
    "position_bias": "attention biases",
    "dropout": "attention dropout (call model.eval())",
    "return_shared_kv_states": "a draft model that reads this model's keys and values",
}


class Call(NamedTuple):
    """What a layer asks of attention. Tensors are `[batch, heads, tokens, dim]`."""

    module: Any
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None
    scale: float
    soft_cap: float | None
    sink_logits: torch.Tensor | None
    others: dict[str, Any]


Attend = Callable[[Call], torch.Tensor]
"""Returns `[batch, tokens, heads, dim]`."""

# The config is shared state, so threads take turns at a decoder that has been wrapped.
_turns: weakref.WeakKeyDictionary[torch.nn.Module, threading.RLock] = weakref.WeakKeyDictionary()

# Not every model hands its keyword arguments down to attention, so these go around them.
_attend: ContextVar[Attend] = ContextVar("attend")
_outer_mask: ContextVar[Any] = ContextVar("outer_mask")


class RoutedCache(abc.ABC):
    @abc.abstractmethod
    def step(
        self, decoder: torch.nn.Module, batch: int, tokens: int, attention_mask: Any
    ) -> contextlib.AbstractContextManager[Attend]:
        """Spans one forward pass, and gives the attention function for it."""


class UnsupportedError(ValueError):
    def __init__(self, feature: str, remedy: str = "use DynamicCache instead") -> None:
        super().__init__(feature, remedy)

    def __str__(self) -> str:
        return "TurboQuantCache does not support {}; {}".format(*self.args)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    for name, feature in _UNSUPPORTED_ARGUMENTS.items():
        if isinstance(given := others.get(name), torch.Tensor) or given:
            raise UnsupportedError(feature)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    sinks = None if s_aux is None else s_aux.detach().float()
    call = Call(module, query, key, value, attention_mask, scale, softcap or None, sinks, others)
    return _attend.get()(call), None


@contextlib.contextmanager
def _switched(decoder: torch.nn.Module, variable: ContextVar[Any], value: Any) -> Iterator[None]:
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, make_mask)
    config: Any = decoder.config
    with _turns.setdefault(decoder, threading.RLock()):
        usual, token = config._attn_implementation, variable.set(value)
        try:
            config._attn_implementation = {"": _NAME}
            yield
        finally:
            config._attn_implementation = {"": usual}
            variable.reset(token)


def routed(decoder: torch.nn.Module, attend: Attend) -> contextlib.AbstractContextManager[None]:
    """Inside, the decoder calls `attend` in every attention layer."""
    return _switched(decoder, _attend, attend)


def _forward(
    decoder: torch.nn.Module, is_outer: bool, original: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling():
        return original(*args, **kwargs)
    cache = next((x for x in (*args, *kwargs.values()) if isinstance(x, RoutedCache)), None)
    if cache is None or _attend.get(None) is not None:
        with _turns.setdefault(decoder, threading.RLock()):
            return original(*args, **kwargs)
    given = kwargs | inspect.signature(original).bind_partial(*args).arguments if args else kwargs
    mask = given.get("attention_mask")
    if is_outer:
        with _switched(decoder, _outer_mask, mask):
            return original(*args, **kwargs)
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        mask = _outer_mask.get(mask)
    inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if inputs is None or inputs.ndim < 2:
        raise ValueError("pass input_ids or inputs_embeds, with a batch axis")
    batch, tokens = inputs.shape[:2]
    with cache.step(decoder, batch, tokens, mask) as attend, routed(decoder, attend):
        return original(*args, **kwargs)


def wrap_forward(model: torch.nn.Module, decoder: torch.nn.Module) -> None:
    """Idempotent. A partial, unlike a closure, follows its module through `copy.deepcopy`.

    A multimodal model may make its decoder's masks, so the decoder's parent is wrapped too.
    """
    outer = [
        module
        for module in model.modules()
        if decoder in module.children()
        and getattr(module, "config", decoder.config) is not decoder.config
    ]
    for module in decoder, *outer:
        if getattr(module.forward, "func", None) is not _forward:
            wrapper = functools.partial(_forward, decoder, module is not decoder, module.forward)
            module.forward = functools.update_wrapper(wrapper, module.forward)
