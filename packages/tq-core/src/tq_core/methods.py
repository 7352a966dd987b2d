"""Keeps the registry of quantization methods, and checks stored codes against it.

`Quantizer` registers its subclasses here, so that `Codes.load` can validate a file without
importing the quantizers.
"""

from typing import Any

import torch

METHODS: dict[str, Any] = {}
"""Maps the `method` in a quantizer's settings to its subclass of `Quantizer`."""


def describe_settings(settings: dict[str, Any]) -> str:
    """Formats a quantizer's settings as the call that would create it."""
    arguments = (f"{name}={value!r}" for name, value in settings.items() if name != "method")
    return f"{settings['method']}({', '.join(arguments)})"


def check_codes(packed: torch.Tensor, scales: torch.Tensor, settings: dict[str, Any]) -> None:
    """Raises `ValueError` if a scale is not finite, or the tensors do not fit the settings."""
    method = METHODS.get(settings["method"])
    expected = method.code_sizes(settings) if method else None
    found = packed.shape[-1], scales.shape[-1]
    if expected and expected != found:
        raise ValueError(
            f"{describe_settings(settings)} takes {expected[0]} packed bytes and {expected[1]} "
            f"scales a vector, not {found[0]} and {found[1]}"
        )
    if scales.numel() and not all(x.isfinite() for x in scales.aminmax()):
        raise ValueError("the scales hold NaN or infinity")
