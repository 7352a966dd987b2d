"""The tokens that a model is calibrated on.

Keys are cached after RoPE, so their statistics must cover every position, though the text is short.
Each passage therefore runs twice in one batch: at its true positions, and at random ones. Both
copies are handed the first one's attention output. Their hidden states stay equal, and the model's
own RoPE, whatever its kind, spreads the second copy's queries and keys over the whole range.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from tq_cache.capture.text import CalibrationText, excerpts
from tq_cache.errors import UsageError

PASSAGE_TOKENS = 1024
_RANDOM_TOKENS = 2048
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
    text: CalibrationText | None = None,
) -> CalibrationSample:
    """Encodes `text`, by default the bundled one. Without an encoder, the tokens are random.

    A pass takes a passage's two copies. Some RoPE scaling applies only to sequences longer than
    `unscaled_positions`; every other passage stays below.
    """
    random, text = np.random.RandomState(0), text or CalibrationText()
    shorter_range = min(max_positions, unscaled_positions or max_positions)
    length = max(_QUOTE_TOKENS, min(PASSAGE_TOKENS, shorter_range))
    unquoted = length * 3 // 4
    if encode:
        ids = _text_passages(text, encode, vocab_size, length, unquoted)
    elif text.own:
        raise UsageError(
            "calibrating on your own text needs the model's tokenizer, and there is none"
        )
    else:
        ids = random.randint(vocab_size, size=(_RANDOM_TOKENS // length, unquoted))
    # Passages end in quotations of themselves, which wake the heads that recall distant tokens.
    starts = random.randint(unquoted, size=(len(ids), length // _QUOTE_TOKENS + 1, 1))
    quoted = (starts + np.arange(_QUOTE_TOKENS)).reshape(len(ids), -1)[:, : length - unquoted]
    ids = np.concatenate([ids, np.take_along_axis(ids, quoted % unquoted, 1)], 1)
    true = np.broadcast_to(np.arange(length) % max_positions, ids.shape)
    spread = random.randint(max_positions, size=ids.shape)
    if shorter_range < max_positions:
        # Dynamic scaling goes back to its first frequencies only for a sequence short of the limit.
        spread[::2] %= shorter_range - 1
    positions = np.stack([true, spread], 1)
    return CalibrationSample(torch.from_numpy(np.stack([ids, ids], 1)), torch.from_numpy(positions))


def _text_passages(
    text: CalibrationText, encode: Encoder, vocab_size: int, length: int, unquoted: int
) -> np.ndarray:
    """Returns the first `unquoted` tokens of each passage of `length`.

    The user's text adds at most as many passages as the bundled files fill. A text that falls short
    of its last passage starts again.
    """

    def tokens_of(part: str) -> list[int]:
        tokens = encode(part)
        if not tokens or max(tokens) >= vocab_size:
            raise UsageError(f"the tokenizer does not fit the model's vocabulary of {vocab_size}")
        return tokens

    passages = np.concatenate(
        [
            np.resize(tokens_of(part), (tokens // length, unquoted))
            for part, tokens in text.bundled()
        ]
    )
    if text.own:
        own = np.concatenate(excerpts(tokens_of(text.own), passages.size))
        count = math.ceil(len(own) / unquoted)
        passages = np.concatenate([passages, np.resize(own, (count, unquoted))])
    opening = encode("")[:1]
    passages[:, : len(opening)] = opening
    return passages
