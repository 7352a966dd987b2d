"""95% confidence intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

BLOCK_TOKENS = 16


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float

    def exp(self) -> "Estimate":
        return Estimate(*(math.exp(min(x, 700)) for x in self))


def per_token(values: Sequence[float]) -> Estimate:
    """Student's interval over the means of blocks, since neighbouring tokens are correlated."""
    blocks = np.array_split(np.asarray(values), max(2, len(values) // BLOCK_TOKENS))
    mean, error = float(np.mean(values)), stats.sem([block.mean() for block in blocks])
    radius = float(stats.t.ppf(0.975, len(blocks) - 1) * error)
    return Estimate(mean, mean - radius, mean + radius)


def per_token_skewed(values: Sequence[float]) -> Estimate:
    """The same on a log scale, for positive values whose mean comes from a few large ones."""
    mean, _, high = per_token(values)
    if mean <= 0:
        return Estimate(0, 0, 0)
    factor = math.exp((high - mean) / mean)
    return Estimate(mean, mean / factor, mean * factor)


def score(values: Sequence[float]) -> Estimate:
    """For values from 0 to 1. With only 0 and 1 it is Agresti and Coull's interval."""
    return _padded(values, [0, 0, 1, 1])


def score_change(differences: Sequence[float]) -> Estimate:
    """For paired differences of scores. With only -1, 0 and 1 it is Bonett and Price's."""
    return _padded(differences, [-1, 1])


def _padded(values: Sequence[float], extremes: list[float]) -> Estimate:
    """A few imagined extreme results keep equal ones from giving an interval of no width."""
    padded = np.array([*values, *extremes])
    centre, radius = padded.mean(), stats.norm.ppf(0.975) * stats.sem(padded, ddof=0)
    low, high = np.clip([centre - radius, centre + radius], min(extremes), max(extremes))
    return Estimate(float(np.mean(values)), float(low), float(high))
