"""Spends a mean number of bits where errors cost most."""

import heapq
import math
from collections.abc import Sequence

from tq_kernels.layout import FIELDS

_ERROR = {1: 0.85, 2: 0.133, 3: 0.036, 4: 0.0096}
"""For each width, this is the squared error of the unbiased quantizer, relative to its input.

One bit is charged more than its 0.571, because it gains less from feedback than the others do.
"""


def allocate_bits(
    costs: Sequence[float], sizes: Sequence[int], floors: Sequence[int], mean: float
) -> list[int]:
    """Bits for items of `sizes` elements, whose errors count in proportion to `costs`.

    Bits go one at a time to wherever they remove the most error. Costs are estimates, so no item
    gets less than its floor, or more than one bit less than the mean.
    The result's mean is as near `mean` as fits below it.
    """
    bits = [max(floor, math.ceil(mean - 1)) for floor in floors]
    spare = sum((mean - given) * size for given, size in zip(bits, sizes, strict=True))

    def offer(i: int) -> tuple[float, int]:
        return costs[i] * (_ERROR[bits[i] + 1] - _ERROR[bits[i]]) / sizes[i], i

    offers = sorted(map(offer, range(len(costs))))
    while offers:
        _, i = heapq.heappop(offers)
        if sizes[i] <= spare:
            bits[i], spare = bits[i] + 1, spare - sizes[i]
            if bits[i] < max(FIELDS):
                heapq.heappush(offers, offer(i))
    return bits
