"""The per-layer objects that transformers expects a cache to hold."""

from typing import Any, NoReturn

import torch
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from tq_cache.hf.padding import Padding


def wrong_model() -> ValueError:
    return ValueError("a TurboQuantCache works only in a call of the model it was made for")


class AttentionLayer(CacheLayerMixin):
    """Answers transformers' questions about a layer. The contents are in one of the stores."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, padding: Padding, sliding_window: int | None) -> None:
        CacheLayerMixin.__init__(self)
        self._padding, self._sliding_window = padding, sliding_window
        self.is_sliding, self.record_past = sliding_window is not None, False

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def get_seq_length(self) -> int:
        return self._padding.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._padding.length + query_length, 0

    def get_max_length(self) -> int:
        return self._sliding_window or -1

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise wrong_model()

    lazy_initialization = update


class _HybridLayer(LinearAttentionLayer, AttentionLayer):
    """Stands for a layer with both attention and a recurrence.

    transformers' own code keeps the recurrent state.
    """

    is_compileable = False
    get_seq_length = AttentionLayer.get_seq_length

    def __init__(self, padding: Padding, sliding_window: int | None, states: int) -> None:
        AttentionLayer.__init__(self, padding, sliding_window)
        LinearAttentionLayer.__init__(self, number_of_states=states)


def attention_layer(usual: Any, padding: Padding, sliding_window: int | None) -> AttentionLayer:
    """Returns the stand-in for the layer that a `DynamicCache` would have."""
    if is_recurrent(usual):
        return _HybridLayer(padding, sliding_window, usual.number_of_states)
    return AttentionLayer(padding, sliding_window)


def exact_layer(sliding_window: int | None) -> DynamicLayer:
    return DynamicSlidingWindowLayer(sliding_window) if sliding_window else DynamicLayer()


def is_recurrent(layer: Any) -> bool:
    return isinstance(layer, LinearAttentionLayer)


def held_tensors(layer: Any) -> list[torch.Tensor]:
    """Returns an exact layer's keys and values, or a recurrent one's states."""
    if is_recurrent(layer):
        history = getattr(layer, "recurrent_states_history", {}).values()
        groups = [layer.conv_states.values(), layer.recurrent_states.values(), *history]
    else:
        groups = [(layer.keys, layer.values)]
    return [tensor for group in groups for tensor in group if tensor is not None]


def can_crop(layer: Any, columns: int, length: int) -> bool:
    """Returns whether an exact or recurrent layer can undo the last `columns` of `length`.

    Its own `crop` does not always check.
    """

    def is_enough(held: int, needed: int) -> bool:
        return held - columns >= min(needed, length - columns)

    if is_recurrent(layer):
        history = getattr(layer, "recurrent_states_history", {})
        states = [i for i, state in layer.recurrent_states.items() if state is not None]
        inputs = {i: x.shape[-1] for i, x in layer.conv_states.items() if x is not None}
        return (
            layer.record_past
            and all(len(history.get(i, ())) >= columns for i in states)
            and all(is_enough(held, layer.conv_kernel_size[i]) for i, held in inputs.items())
        )
    if not layer.is_sliding or length < layer.sliding_window:
        return True
    return layer.record_past and is_enough(layer.keys.shape[-2], layer.sliding_window - 1)
