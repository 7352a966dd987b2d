"""The tokens that a model is calibrated on.

Keys are cached after RoPE, so their statistics must cover every position, though the text is short.
Each passage therefore runs twice in one batch: at its true positions, and at random ones. Both
copies are handed the first one's attention output. Their hidden states stay equal, and the model's
own RoPE, whatever its kind, spreads the second copy's queries and keys over the whole range.
"""

from collections.abc import Callable
from importlib.resources import files
from typing import NamedTuple

import numpy as np
import torch

from tq_cache.errors import UsageError

TOKENS = 2048
PASSAGE_TOKENS = 1024
_QUOTE_TOKENS = 16

Encoder = Callable[[str], list[int]]


class CalibrationSample(NamedTuple):
    """Both are `[passages, 2, tokens]`: a passage at its true positions, then at random ones."""

    ids: torch.Tensor
    positions: torch.Tensor


def calibration_sample(
    encode: Encoder | None,
    vocab_size: int,
    max_positions: int,
    unscaled_positions: int | None = None,
) -> CalibrationSample:
    """Returns the bundled text through `encode`; without an encoder, seeded random tokens.

    A pass takes a passage's two copies. Some RoPE scaling applies only to sequences longer than
    `unscaled_positions`; half of the passages stay below.
    """
    random = np.random.RandomState(0)
    shorter_range = min(max_positions, unscaled_positions or max_positions)
    length = max(_QUOTE_TOKENS, min(PASSAGE_TOKENS, shorter_range))
    shape = TOKENS // length, length * 3 // 4
    if encode:
        text = encode(
            files("tq_cache.capture").joinpath("calibration.txt").read_text(encoding="utf-8")
        )
        opening = encode("")[:1]
        if not text or max(text) >= vocab_size:
            raise UsageError(f"the tokenizer does not fit the model's vocabulary of {vocab_size}")
        ids = np.resize(text, shape)
        ids[:, : len(opening)] = opening
    else:
        ids = random.randint(vocab_size, size=shape)
    # Passages end in quotations of themselves, which wake the heads that recall distant tokens.
    starts = random.randint(shape[1], size=(len(ids), length // _QUOTE_TOKENS + 1, 1))
    quoted = (starts + np.arange(_QUOTE_TOKENS)).reshape(len(ids), -1)[:, : length - shape[1]]
    ids = np.concatenate([ids, np.take_along_axis(ids, quoted % shape[1], 1)], 1)
    true = np.broadcast_to(np.arange(length) % max_positions, ids.shape)
    spread = random.randint(max_positions, size=ids.shape)
    if shorter_range < max_positions:
        # Dynamic scaling goes back to its first frequencies only for a sequence short of the limit.
        spread[::2] %= shorter_range - 1
    positions = np.stack([true, spread], 1)
    return CalibrationSample(torch.from_numpy(np.stack([ids, ids], 1)), torch.from_numpy(positions))
