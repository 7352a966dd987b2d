"""Recomputes the exact window after a long crop.

The ring buffer holds only the newest tokens, so a long crop leaves the last tokens that remain in
the pages alone. The next query attends to those more than to any others. Running them through the
model again gives keys and values that are much closer to exact than their codes are.
"""

from typing import Any

import torch

from tq_cache.hf.contents import CacheContents
from tq_cache.hf.routing import cache_keyword
from tq_cache.hf.survey import input_device

_ENOUGH_EXACT_TOKENS = 16
"""While this many of the newest tokens are still exact, recomputing them gains nothing."""

_RECOMPUTED_TOKENS = 64
"""Only the last of these stay exact. The earlier ones give those an exact window to attend to."""


def refill_window(decoder: Any, cache: Any, contents: CacheContents, window: int) -> None:
    """Crops the last tokens of `cache`, whose contents are `contents`, and feeds them again.

    Does nothing if the window is intact enough, or the model or the log cannot go back.
    """
    needed = min(_ENOUGH_EXACT_TOKENS, window - 1)
    if all(store.has_exact_tail(needed) for store in contents.stores.values()):
        return
    columns = min(contents.padding.columns_holding(_RECOMPUTED_TOKENS), contents.log.columns)
    while columns and not contents.can_crop(columns):
        columns //= 2
    if not columns:
        return
    log, device = contents.log, input_device(decoder)
    inputs = {
        name: tensor[:, -columns:].to(device, torch.long)
        for name, tensor in (("input_ids", log.ids), ("position_ids", log.positions))
        if tensor is not None
    }
    shape = contents.batch_size, contents.padding.length
    real = contents.padding.real
    mask = torch.ones(shape, dtype=torch.bool, device=device) if real is None else real.to(device)
    try:
        contents.crop(columns)
        with torch.no_grad():
            decoder(
                **inputs, attention_mask=mask, use_cache=True, **{cache_keyword(decoder): cache}
            )
    except BaseException:
        contents.is_spoiled = True
        raise
