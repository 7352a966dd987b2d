"""Keeps our cache when Phi-3's `generate` passes `original_max_position_embeddings`.

LongRoPE changes its frequencies there, so the model's `prepare_inputs_for_generation` drops the
cache and the whole sequence runs again, into a new `DynamicCache`. It offers no way to choose that
cache. So the method is wrapped, on the class: where it drops ours, ours is emptied and used again.
"""

import functools
from collections.abc import Callable
from typing import Any

from tq_cache.hf.routing import find_cache


def keep_cache_when_rope_switches(model: Any, decoder: Any) -> None:
    """`model` may be a wrapper, such as PEFT's, that has its own version of the method."""
    if hasattr(decoder.config, "original_max_position_embeddings"):
        for model_class in {module.__class__ for module in model.modules()}:
            if hasattr(model_class, "prepare_inputs_for_generation"):
                _wrap(model_class)


@functools.cache
def _wrap(model_class: Any) -> None:
    usual: Callable[..., dict[str, Any]] = model_class.prepare_inputs_for_generation

    @functools.wraps(usual)
    def prepare_inputs(*args: Any, **kwargs: Any) -> dict[str, Any]:
        inputs, cache = usual(*args, **kwargs), find_cache(args, kwargs)
        if cache is None or find_cache((), inputs) is not None:
            return inputs
        was_recording = any(getattr(layer, "record_past", False) for layer in cache.layers)
        cache.reset()
        if was_recording:
            cache.activate_past_recording()
        # Without a length for the new tokens, all of the sequence is fed.
        return usual(*args, **kwargs | {"next_sequence_length": None})

    model_class.prepare_inputs_for_generation = prepare_inputs
