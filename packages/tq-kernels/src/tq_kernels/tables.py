"""Exposes the layout's bit fields and the codebooks to compiled code, as arrays indexed by bits."""

import numpy as np
import torch

from tq_core import Segment
from tq_core.codebook import nearest
from tq_kernels.layout import FIELDS, PAGE_TOKENS, num_parts, num_planes

NEAREST_OFFSET = 128
"""The `NEAREST_*` tables are indexed by `floor(2 * x) + NEAREST_OFFSET`, clamped to their size.

Levels are integers, so the boundaries between them are multiples of a half.
"""

_GAINS = (1 + 0.15 * np.linspace(-1, 1, PAGE_TOKENS)).astype(np.float32)
DITHER = _GAINS[np.arange(PAGE_TOKENS) * 39 % PAGE_TOKENS]
"""A value is rounded at this multiple of the usual size, according to its slot in the page.

In a run of one token all values are equal. With equal rounding errors too, attention could not
average those out. Stepping by 39, near 64 over the golden ratio, keeps neighbours' gains apart.
"""

_SIZE = max(FIELDS) + 1

PARTS = np.zeros(_SIZE, np.int64)
PLANES = np.zeros(_SIZE, np.int64)
SHIFTS = np.zeros((_SIZE, 4, 3), np.int64)
"""This and `MASKS` are `[bits, pair of parts, plane]`. A mask is zero where there is no field."""
MASKS = np.zeros((_SIZE, 4, 3), np.int64)
LEVELS = np.zeros((_SIZE, 16), np.int8)
TARGET_RMS = np.zeros(_SIZE, np.float32)
NEAREST_CODE = np.zeros((_SIZE, 2 * NEAREST_OFFSET), np.uint8)
NEAREST_LEVEL = np.zeros((_SIZE, 2 * NEAREST_OFFSET), np.float32)


def _fill(bits: int) -> None:
    PARTS[bits], PLANES[bits] = num_parts(bits), num_planes(bits)
    for pair, fields in enumerate(FIELDS[bits]):
        for plane, shift, mask in fields:
            SHIFTS[bits, pair, plane], MASKS[bits, pair, plane] = shift, mask
    segment = Segment(1, bits)
    LEVELS[bits, : 2**bits], TARGET_RMS[bits] = segment.levels, segment.target_rms
    cells = torch.arange(-NEAREST_OFFSET, NEAREST_OFFSET, device="cpu") / 2
    NEAREST_CODE[bits] = nearest(cells.double(), cells.new_tensor(segment.levels).double()).numpy()
    NEAREST_LEVEL[bits] = LEVELS[bits, NEAREST_CODE[bits]]


for _bits in FIELDS:
    _fill(_bits)
