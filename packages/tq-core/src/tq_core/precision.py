"""Keeps the caller's autocast region from lowering the precision of the quantizers."""

import contextlib
from collections.abc import Iterator

import torch

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Turns autocast off for this thread. It also works as a decorator."""
    with contextlib.ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, _DEVICE_TYPES):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
