"""Learns how a model uses its cache by watching a forward pass, since configs do not tell.

Whatever is unsupported shows here, and so is refused when the cache is made.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin

from tq_cache.hf.latent import Expansion
from tq_cache.hf.layers import held_tensors
from tq_cache.hf.masks import is_spelled_out, sliding_window
from tq_cache.hf.replica import replicate
from tq_cache.hf.routing import AttentionCall, UnsupportedError, cache_keyword, routed
from tq_cache.layer import RECURRENT_TYPES, LayerShape, LayerSpec, unsupported_layer_types

_HARMLESS_TENSORS = {"position_ids", "cache_position"}
_TOKENS = 4

NewTokens = dict[int, tuple[torch.Tensor, torch.Tensor]]
"""Holds the pair that each layer passed to `update`: keys and values, or latents and RoPE keys."""


@dataclass(eq=False)
class HfLayer(LayerSpec):
    """One attention layer of a transformers model. Only MLA has an `expansion`."""

    is_last_reader: bool
    expansion: Expansion | None
    device: torch.device

    def take(self, new_tokens: NewTokens) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the new tokens of the cache that it reads. The last reader removes them."""
        return new_tokens.pop(self.source) if self.is_last_reader else new_tokens[self.source]

    def operands(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns the query, key and value that the kernels take, given what `take` returned."""
        if self.expansion is None:
            return query, key, value
        return self.expansion.absorb(query), torch.cat([key, value], -1), key

    def result(self, output: torch.Tensor) -> torch.Tensor:
        """Returns the kernels' `[batch, tokens, heads, dim]` output as the model expects it."""
        return output if self.expansion is None else self.expansion.expand(output)


class RecordingCache(DynamicCache):
    """Notes keys and values instead of keeping them. Recurrent layers use it as usual."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.new_tokens: NewTokens = {}

    def update(
        self, key: torch.Tensor, value: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if layer_idx in self.new_tokens:
            raise UnsupportedError("layers that write to their cache twice in one pass")
        self.new_tokens[layer_idx] = key, value
        return key, value


def input_device(decoder: Any) -> torch.device:
    """An offloaded model reports the meta device, and its hooks move the inputs themselves."""
    return torch.device("cpu") if decoder.device.type == "meta" else decoder.device


def layer_devices(decoder: Any, attention: list[HfLayer], count: int) -> dict[int, torch.device]:
    """Returns the device of each layer's state. A recurrent layer's is that of its weights."""
    devices = dict.fromkeys(range(count), input_device(decoder))
    for module in decoder.modules():
        weight = next(module.parameters(), None) if hasattr(module, "layer_idx") else None
        if weight is not None and not weight.is_meta:
            devices[module.layer_idx] = weight.device
    return devices | {layer.source: layer.device for layer in attention}


def watch(
    decoder: Any,
    ids: torch.Tensor,
    positions: torch.Tensor,
    attend: Callable[[AttentionCall, NewTokens], torch.Tensor],
) -> RecordingCache:
    """Runs `decoder`, which should be a replica, with `attend` as its attention."""
    recording, device = RecordingCache(decoder.config), input_device(decoder)
    with torch.no_grad(), routed(decoder, lambda call: attend(call, recording.new_tokens)):
        decoder(
            input_ids=ids.to(device),
            attention_mask=torch.ones_like(ids, device=device),
            position_ids=positions.to(device),
            use_cache=True,
            **{cache_keyword(decoder): recording},
        )
    return recording


def find_decoder(model: Any) -> Any:
    """Raises `UnsupportedError`."""
    if model.config.is_encoder_decoder:
        raise UnsupportedError("encoder-decoder models")
    if not isinstance(decoder := model.get_decoder(), PreTrainedModel):
        raise UnsupportedError(f"{type(model).__name__}, whose attention cannot be replaced")
    return decoder


def survey(decoder: Any) -> list[HfLayer]:
    """Returns the attention layers in the order that they run. Raises `UnsupportedError`."""
    decoder, name = replicate(decoder), type(decoder).__name__
    if others := unsupported_layer_types(decoder.config):
        raise UnsupportedError(f"layers of type {', '.join(others)}")
    found: list[HfLayer] = []

    def attend(call: AttentionCall, new_tokens: NewTokens) -> torch.Tensor:
        found.append(_describe(decoder, call, new_tokens, found))
        group = call.query.shape[1] // call.value.shape[1]
        return call.value.repeat_interleave(group, 1).transpose(1, 2).contiguous()

    positions = torch.arange(_TOKENS)[None]
    try:
        recording = watch(decoder, positions + 3, positions, attend)
    except (UnsupportedError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsupportedError(
            f"{name}, whose attention or cache cannot be replaced ({error!r})"
        ) from error
    last_readers = {layer.source: layer.number for layer in found}
    if recording.new_tokens.keys() - last_readers.keys():
        raise UnsupportedError(f"{name}, whose attention cannot be replaced")
    if not found:
        raise UnsupportedError(f"{name}, which has no KV cache to compress", "pass it no cache")
    _check_usual_cache(decoder.config, recording.layers, found)
    return [replace(x, is_last_reader=last_readers[x.source] == x.number) for x in found]


def _check_usual_cache(config: Any, usual: list[Any], found: list[HfLayer]) -> None:
    """Some rules show only in the cache that the model would make for itself."""
    by_number = {x.number: x for x in found}
    expected = {n for n, layer in enumerate(usual) if isinstance(layer, CacheLayerMixin)}
    types = enumerate(getattr(config, "layer_types", None) or ())
    unused = {n for n, kind in types if kind in RECURRENT_TYPES and not held_tensors(usual[n])}
    if odd := unused | (expected - by_number.keys()) | ({x.source for x in found} - expected):
        raise UnsupportedError(
            f"cross-attention, or state outside the cache, as in layer {min(odd)}"
        )
    for number in expected:
        window = getattr(usual[number], "sliding_window", None)
        reach = getattr(config, "max_position_embeddings", None) or math.inf
        if window and window < reach and window != by_number[number].shape.sliding_window:
            raise UnsupportedError(
                f"sliding_window={window} in the config of a model whose mask ignores it",
                "set it to None if the model attends to all tokens",
            )


def _describe(
    decoder: Any, call: AttentionCall, new_tokens: NewTokens, earlier: list[HfLayer]
) -> HfLayer:
    is_causal = call.others.get("is_causal")
    if is_causal is None:
        is_causal = getattr(call.module, "is_causal", True)
    if not is_causal or is_spelled_out(call.mask):
        raise UnsupportedError("masks other than causal ones with padding or a sliding window")
    for name in call.others.keys() - _HARMLESS_TENSORS:
        if isinstance(call.others[name], torch.Tensor):
            raise UnsupportedError(f"attention that takes `{name}`")
    window, known = sliding_window(call.mask), {layer.number: layer for layer in earlier}
    if (number := next(reversed(new_tokens), None)) is None or number in known:
        return _describe_reader(call, new_tokens, known)
    key, value = new_tokens[number]
    expansion = None
    if key is not call.key or value is not call.value:
        if not hasattr(call.module, "kv_b_proj") or key.shape[1] != 1:
            raise UnsupportedError("models that transform their cached keys or values")
        expansion = Expansion.of(decoder, call, key, value)
    if earlier and (expansion is None) != (earlier[0].expansion is None):
        raise UnsupportedError("MLA beside other attention in one model")
    num_heads, num_kv_heads = call.query.shape[1], key.shape[1]
    if expansion is None:
        shape = LayerShape(num_heads, num_kv_heads, key.shape[-1], value.shape[-1], window)
    else:
        latent_dim, rope_dim = key.shape[-1], value.shape[-1]
        expanded_dims = call.key.shape[-1], call.value.shape[-1]
        shape = LayerShape(num_heads, 1, latent_dim + rope_dim, latent_dim, window, expanded_dims)
    return HfLayer(number, number, shape, True, expansion, key.device)


def _describe_reader(
    call: AttentionCall, new_tokens: NewTokens, known: dict[int, HfLayer]
) -> HfLayer:
    """Describes a layer that cached nothing.

    What it reads may have been copied from another device.
    """
    number = getattr(call.module, "layer_idx", None)
    for source, pair in reversed(new_tokens.items()):
        pairs = zip(pair, (call.key, call.value), strict=True)
        if (
            isinstance(number, int)
            and number not in known
            and source in known
            and known[source].shape.sliding_window == sliding_window(call.mask)
            and all(torch.equal(a.to(b.device), b) for a, b in pairs)
        ):
            return replace(known[source], number=number)
    raise UnsupportedError("attention over keys and values that the model does not cache")
