"""Sends a model's attention to us for one call, on one thread, without changing the model.

Our attention and mask functions are registered with transformers' public interfaces. But
transformers chooses among those by a name in the model's config, which all threads share, and has
no extension point that lets a cache choose. So `install` wraps two attributes of its base classes:

- `PreTrainedModel.__call__` looks for our cache among the arguments, and starts a step if so.
- `PreTrainedConfig._attn_implementation` gives our name to the thread that is in such a step.

Every other call passes through both unchanged, and can still be compiled as one graph.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from tq_cache.errors import UsageError
from tq_cache.hf.masks import make_mask

_NAME = "turboquant"
_TOKEN_INPUTS = {"input_ids", "attention_mask", "position_ids", "cache_position"}
_UNSUPPORTED_ARGUMENTS = {
    "position_bias": "attention biases",
    "dropout": "attention dropout (call model.eval())",
    "return_shared_kv_states": "a draft model that reads this model's keys and values",
}


class AttentionCall(NamedTuple):
    """Holds the arguments of one layer's attention. Tensors are `[batch, heads, tokens, dim]`."""

    module: Any
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None
    scale: float
    soft_cap: float | None
    sink_logits: torch.Tensor | None
    others: dict[str, Any]


Attend = Callable[[AttentionCall], torch.Tensor]
"""Returns `[batch, tokens, heads, dim]`."""


class DecoderInputs(NamedTuple):
    """The arguments of one forward pass of the decoder."""

    batch: int
    tokens: int
    attention_mask: Any
    position_ids: torch.Tensor | None
    input_ids: torch.Tensor | None
    """This is None if the pass has any other input, such as embeddings or token types."""


class RoutedCache:
    """A cache implements this to have the model's attention routed to it."""

    def decoder_for(self, model: PreTrainedModel) -> PreTrainedModel:
        """Returns the decoder that this cache serves. `model` is being called with the cache."""
        raise NotImplementedError

    def step(
        self, decoder: PreTrainedModel, inputs: DecoderInputs
    ) -> contextlib.AbstractContextManager[Attend]:
        """Spans one forward pass, and gives the attention function for it."""
        raise NotImplementedError


class _Route(threading.local):
    """The current thread's step. Not every model passes keyword arguments down to attention.

    Unlike a `ContextVar`, a `threading.local` can be read without a graph break.
    """

    def __init__(self) -> None:
        self.config: Any = None
        self.attend: Any = None
        self.outer_mask: Any = None
        self.running: Any = None


_route = _Route()
_wrappers: set[Callable[..., Any]] = set()


class UnsupportedError(UsageError):
    def __init__(self, feature: str, remedy: str = "use DynamicCache instead") -> None:
        super().__init__(feature, remedy)

    def __str__(self) -> str:
        return "TurboQuantCache does not support {}; {}".format(*self.args)


@torch.compiler.disable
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
    call = AttentionCall(
        module, query, key, value, attention_mask, scale, softcap or None, sinks, others
    )
    return _route.attend(call), None


@contextlib.contextmanager
def _routing(config: PreTrainedConfig, attend: Attend | None, outer_mask: Any) -> Iterator[None]:
    before = _route.config, _route.attend, _route.outer_mask
    try:
        _route.config, _route.attend, _route.outer_mask = config, attend, outer_mask
        yield
    finally:
        _route.config, _route.attend, _route.outer_mask = before


def routed(decoder: PreTrainedModel, attend: Attend) -> contextlib.AbstractContextManager[None]:
    """Inside, and on this thread only, the decoder calls `attend` in every attention layer."""
    install()
    return _routing(decoder.config, attend, None)


def cache_keyword(model: torch.nn.Module) -> str:
    """Returns the name of the model's cache argument.

    transformers is renaming it, model by model.
    """
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def find_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns our cache, if it is among the arguments under any name."""
    for argument in *args, *kwargs.values():
        if isinstance(argument, RoutedCache):
            return argument
    return None


def _watching(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a model class's `__call__`, so that it looks for our cache."""

    def call(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
        cache = find_cache(args, kwargs)
        # A class's own `__call__` and its base's may both be wrapped. Only the first starts a step.
        if cache is None or model is _route.running:
            return usual(model, *args, **kwargs)
        return _call_with_cache(model, cache, usual, args, kwargs)

    _wrappers.add(call)
    return call


def _inherited_call(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    return super(PreTrainedModel, model).__call__(*args, **kwargs)


@torch.compiler.disable
def _call_with_cache(
    model: PreTrainedModel,
    cache: RoutedCache,
    usual: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Runs eagerly, because the cache's bookkeeping is in Python and changes in every step."""

    def run() -> Any:
        outer, _route.running = _route.running, model
        try:
            return usual(model, *args, **kwargs)
        finally:
            _route.running = outer

    decoder = cache.decoder_for(model)
    # The parent of a multimodal model's decoder may make the decoder's masks.
    makes_masks = model.config is not decoder.config and decoder in model.children()
    if model is not decoder and not makes_masks:
        return run()
    given = kwargs
    if args:
        given = kwargs | inspect.signature(model.forward).bind_partial(*args).arguments
    if makes_masks:
        with _routing(decoder.config, None, given.get("attention_mask")):
            return run()
    with cache.step(decoder, _inputs(decoder, given)) as attend, routed(decoder, attend):
        return run()


def _inputs(decoder: PreTrainedModel, given: dict[str, Any]) -> DecoderInputs:
    mask = given.get("attention_mask")
    is_padding_mask = isinstance(mask, torch.Tensor) and mask.ndim == 2
    if not is_padding_mask and _route.config is decoder.config:
        mask = _route.outer_mask
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if tokens is None or tokens.ndim < 2:
        raise ValueError("pass input_ids or inputs_embeds, with a batch axis")
    tensors = {name for name, value in given.items() if isinstance(value, torch.Tensor)}
    ids = given.get("input_ids") if tensors <= _TOKEN_INPUTS else None
    return DecoderInputs(tokens.shape[0], tokens.shape[1], mask, given.get("position_ids"), ids)


@functools.cache
def install() -> None:
    """Runs when a process makes or loads its first cache, so that importing changes nothing."""
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, torch.compiler.disable(make_mask))
    usual = PreTrainedConfig._attn_implementation
    usual_name = usual.fget

    def attention_name(config: PreTrainedConfig) -> str | None:
        return _NAME if config is _route.config else usual_name(config)

    PreTrainedConfig._attn_implementation = usual.getter(attention_name)
    PreTrainedModel.__call__ = _watching(_inherited_call)


def watch_own_calls(model: PreTrainedModel) -> None:
    """Also wraps the classes in `model` whose own `__call__` may pass over their base's.

    vLLM gives one to the transformers classes that it runs.
    """
    install()
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and type(module).__call__ not in _wrappers:
            own_class: Any = type(module)
            own_class.__call__ = _watching(own_class.__call__)
