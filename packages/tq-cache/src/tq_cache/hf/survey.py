"""Learn how a model uses its cache by watching a forward pass, since configs do not tell.

Whatever is unsupported shows here, and so is refused when the cache is made.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin

from tq_cache.hf.latent import Expansion
from tq_cache.hf.layers import held_tensors
from tq_cache.hf.masks import is_spelled_out, sliding_window
from tq_cache.hf.replica import replicate
from tq_cache.hf.routing import Call, UnsupportedError, cache_keyword, routed

_RECURRENT_TYPES = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_LAYER_TYPES = {"full_attention", "sliding_attention", "moe", "mlp", *_RECURRENT_TYPES}
_HARMLESS_TENSORS = {"position_ids", "cache_position"}
_TOKENS = 4

Offers = dict[int, tuple[torch.Tensor, torch.Tensor]]
"""By layer, the two tensors that it gave the cache: keys and values, or latents and RoPE keys."""


class Attention(NamedTuple):
    """One attention layer. It reads the cache of layer `source`, which is usually its own."""

    number: int
    source: int
    is_last_reader: bool
    sliding_window: int | None
    expansion: Expansion | None
    device: torch.device
    token_dim: int

    def take(self, offers: Offers) -> tuple[torch.Tensor, torch.Tensor]:
        """What `source` offered. Its last reader removes it."""
        return offers.pop(self.source) if self.is_last_reader else offers[self.source]

    def operands(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The query, key and value that the kernels take, given what `source` offered."""
        if self.expansion is None:
            return query, key, value
        return self.expansion.absorb(query), torch.cat([key, value], -1), key

    def result(self, output: torch.Tensor) -> torch.Tensor:
        """The kernels' `[batch, tokens, heads, dim]` output as the model expects it."""
        return output if self.expansion is None else self.expansion.expand(output)


class Tap(DynamicCache):
    """Notes keys and values instead of keeping them. Recurrent layers use it as usual."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.offers: Offers = {}

    def update(
        self, key: torch.Tensor, value: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if layer_idx in self.offers:
            raise UnsupportedError("layers that write to their cache twice in one pass")
        self.offers[layer_idx] = key, value
        return key, value


def input_device(decoder: Any) -> torch.device:
    """An offloaded model reports the meta device, and its hooks move the inputs themselves."""
    return torch.device("cpu") if decoder.device.type == "meta" else decoder.device


def layer_devices(decoder: Any, attention: list[Attention], count: int) -> dict[int, torch.device]:
    """Where each of `count` layers keeps its state. Recurrent layers keep it by their weights."""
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
    attend: Callable[[Call, Offers], torch.Tensor],
) -> Tap:
    """Run `decoder`, which should be a replica, with `attend` as its attention."""
    tap, device = Tap(decoder.config), input_device(decoder)
    with torch.no_grad(), routed(decoder, lambda call: attend(call, tap.offers)):
        decoder(
            input_ids=ids.to(device),
            attention_mask=torch.ones_like(ids, device=device),
            position_ids=positions.to(device),
            use_cache=True,
            **{cache_keyword(decoder): tap},
        )
    return tap


def find_decoder(model: Any) -> Any:
    """Raises `UnsupportedError`."""
    if model.config.is_encoder_decoder:
        raise UnsupportedError("encoder-decoder models")
    if not isinstance(decoder := model.get_decoder(), PreTrainedModel):
        raise UnsupportedError(f"{type(model).__name__}, whose attention cannot be replaced")
    return decoder


def survey(decoder: Any) -> list[Attention]:
    """The attention layers in the order that they run. Raises `UnsupportedError`."""
    decoder, name = replicate(decoder), type(decoder).__name__
    if others := set(getattr(decoder.config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsupportedError(f"layers of type {', '.join(sorted(others))}")
    found: list[Attention] = []

    def attend(call: Call, offers: Offers) -> torch.Tensor:
        found.append(_describe(decoder, call, offers, found))
        group = call.query.shape[1] // call.value.shape[1]
        return call.value.repeat_interleave(group, 1).transpose(1, 2).contiguous()

    positions = torch.arange(_TOKENS)[None]
    try:
        tap = watch(decoder, positions + 3, positions, attend)
    except (UnsupportedError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsupportedError(
            f"{name}, whose attention or cache cannot be replaced ({error!r})"
        ) from error
    last_readers = {layer.source: layer.number for layer in found}
    if tap.offers.keys() - last_readers.keys():
        raise UnsupportedError(f"{name}, whose attention cannot be replaced")
    if not found:
        raise UnsupportedError(f"{name}, which has no KV cache to compress", "pass it no cache")
    _check_usual_cache(decoder.config, tap.layers, found)
    return [x._replace(is_last_reader=last_readers[x.source] == x.number) for x in found]


def _check_usual_cache(config: Any, usual: list[Any], found: list[Attention]) -> None:
    """Some rules show only in the cache that the model would make for itself."""
    by_number = {x.number: x for x in found}
    expected = {n for n, layer in enumerate(usual) if isinstance(layer, CacheLayerMixin)}
    types = enumerate(getattr(config, "layer_types", None) or ())
    unused = {n for n, kind in types if kind in _RECURRENT_TYPES and not held_tensors(usual[n])}
    if odd := unused | (expected - by_number.keys()) | ({x.source for x in found} - expected):
        raise UnsupportedError(
            f"cross-attention, or state outside the cache, as in layer {min(odd)}"
        )
    for number in expected:
        window = getattr(usual[number], "sliding_window", None)
        reach = getattr(config, "max_position_embeddings", None) or math.inf
        if window and window < reach and window != by_number[number].sliding_window:
            raise UnsupportedError(
                f"sliding_window={window} in the config of a model whose mask ignores it",
                "set it to None if the model attends to all tokens",
            )


def _describe(decoder: Any, call: Call, offers: Offers, earlier: list[Attention]) -> Attention:
    is_causal = call.others.get("is_causal")
    if is_causal is None:
        is_causal = getattr(call.module, "is_causal", True)
    if not is_causal or is_spelled_out(call.mask):
        raise UnsupportedError("masks other than causal ones with padding or a sliding window")
    for name in call.others.keys() - _HARMLESS_TENSORS:
        if isinstance(call.others[name], torch.Tensor):
            raise UnsupportedError(f"attention that takes `{name}`")
    window, known = sliding_window(call.mask), {layer.number: layer for layer in earlier}
    if (number := next(reversed(offers), None)) is None or number in known:
        return _describe_reader(call, offers, known)
    key, value = offers[number]
    expansion = None
    if key is not call.key or value is not call.value:
        if not hasattr(call.module, "kv_b_proj") or key.shape[1] != 1:
            raise UnsupportedError("models that transform their cached keys or values")
        expansion = Expansion.of(decoder, call, key, value)
    if earlier and (expansion is None) != (earlier[0].expansion is None):
        raise UnsupportedError("MLA beside other attention in one model")
    token_dim = key.shape[-1] + value.shape[-1]
    return Attention(number, number, True, window, expansion, key.device, token_dim)


def _describe_reader(call: Call, offers: Offers, known: dict[int, Attention]) -> Attention:
    """A layer that cached nothing. What it reads may have been copied from another device."""
    number = getattr(call.module, "layer_idx", None)
    for source, offer in reversed(offers.items()):
        pairs = zip(offer, (call.key, call.value), strict=True)
        if (
            isinstance(number, int)
            and number not in known
            and source in known
            and known[source].sliding_window == sliding_window(call.mask)
            and all(torch.equal(a.to(b.device), b) for a, b in pairs)
        ):
            return known[source]._replace(number=number)
    raise UnsupportedError("attention over keys and values that the model does not cache")
