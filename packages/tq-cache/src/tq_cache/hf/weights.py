"""The identity of a transformers decoder: everything that its keys and values depend on.

It is computed from the tensors' contents each time. PyTorch's version counters miss edits through
`.data` and edits in inference mode, and switching an adapter changes no tensor at all.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tq_cache.capture.identity import Identity, digest_tensors


def decoder_identity(decoder: Any) -> Identity:
    """Reads every weight once, as a decode step does."""
    weights = [*decoder.parameters(), *_packed_weights(decoder)]
    settings = decoder.config.to_dict()
    others = itertools.chain(_saved_buffers(decoder), _offloaded_weights(decoder))
    # As settings, these are ignored by the check of a profile that does not record them.
    settings["other_weights"] = digest_tensors(_plain(others))
    settings["adapters"] = hashlib.sha256(repr(list(_adapter_states(decoder))).encode()).hexdigest()
    return Identity.of(_plain(weights), settings)


def weight_addresses(decoder: torch.nn.Module) -> list[int]:
    """Returns the weights' addresses, which tell when a model has moved to another device."""
    return [weight.data_ptr() for weight in _plain(decoder.parameters())]


def _packed_weights(decoder: torch.nn.Module) -> Iterator[torch.Tensor]:
    """AWQ and GPTQ layers keep their codes and scales in buffers, and have no `weight`."""
    for module in decoder.modules():
        if hasattr(module, "in_features"):
            yield from module.buffers(recurse=False)


def _saved_buffers(decoder: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Yields the other buffers that a checkpoint sets, such as a router's bias."""
    for module in decoder.modules():
        if not hasattr(module, "in_features"):
            for name, buffer in module.named_buffers(recurse=False):
                if name not in module._non_persistent_buffers_set:
                    yield buffer


def _offloaded_weights(decoder: torch.nn.Module) -> Iterator[torch.Tensor]:
    """accelerate leaves meta tensors in a module, and keeps the real ones in the module's hook."""
    for module in decoder.modules():
        hook: Any = getattr(module, "_hf_hook", None)
        if (offloaded := getattr(hook, "weights_map", None)) is not None:
            for name, _ in module.named_parameters(recurse=hook.place_submodules):
                yield offloaded[name]


def _adapter_states(decoder: torch.nn.Module) -> Iterator[tuple[Any, ...]]:
    """Yields, for each of PEFT's layers, the adapters that apply and their strengths."""
    layers: Iterable[Any] = decoder.modules()
    for layer in layers:
        if hasattr(layer, "adapter_layer_names"):
            active = [] if layer.disable_adapters else layer.active_adapters
            scaling = getattr(layer, "scaling", None)
            yield active, scaling, getattr(layer, "merged_adapters", None)


def _plain(weights: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Some quantized weights are tensor subclasses that wrap their codes and scales."""
    for weight in weights:
        if hasattr(weight, "__tensor_flatten__"):
            parts = (getattr(weight, name) for name in weight.__tensor_flatten__()[0])
            yield from _plain(part for part in parts if isinstance(part, torch.Tensor))
        else:
            yield weight
