"""A private copy of a decoder's modules, so that calibration changes nothing for other threads."""

import functools
import types
from typing import Any

import torch


def replicate(module: torch.nn.Module) -> Any:
    """Returns a copy in evaluation mode that shares the module's weights, config and hooks.

    Rotary embeddings get buffers of their own, since dynamic and LongRoPE scaling rewrite them
    according to the positions of each call.
    """
    replica = object.__new__(type(module))
    state = {name: _rebound(value, module, replica) for name, value in vars(module).items()}
    state.pop("_compiled_call_impl", None)
    is_rotary = hasattr(module, "rope_type")
    vars(replica).update(
        state,
        training=False,
        _modules={
            name: None if child is None else replicate(child)
            for name, child in module._modules.items()
        },
        _parameters=module._parameters.copy(),
        _buffers={
            name: buffer.clone() if is_rotary and buffer is not None else buffer
            for name, buffer in module._buffers.items()
        },
    )
    return replica


def _rebound(value: Any, module: torch.nn.Module, replica: torch.nn.Module) -> Any:
    """Libraries such as accelerate replace `forward` with a callable that holds its module."""
    if isinstance(value, types.MethodType) and value.__self__ is module:
        return types.MethodType(value.__func__, replica)
    if isinstance(value, functools.partial):
        arguments = (replica if argument is module else argument for argument in value.args)
        rebound = functools.partial(value.func, *arguments, **value.keywords)
        return functools.update_wrapper(rebound, value)
    return value
