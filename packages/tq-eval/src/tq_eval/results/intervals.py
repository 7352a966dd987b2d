"""Estimates means with 95% confidence intervals."""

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
        """Exponentiates the mean and the bounds, which are capped to stay finite."""
        return Estimate(*(math.exp(min(x, 700)) for x in self))


def per_token(values: Sequence[float]) -> Estimate:
    """Returns Student's interval over block means, since neighbouring tokens are correlated."""
    blocks = np.array_split(np.asarray(values), max(2, len(values) // BLOCK_TOKENS))
    mean, error = float(np.mean(values)), stats.sem([block.mean() for block in blocks])
    radius = float(stats.t.ppf(0.975, len(blocks) - 1) * error)
    return Estimate(mean, mean - radius, mean + radius)


def per_token_skewed(values: Sequence[float]) -> Estimate:
    """Returns `per_token`'s interval on a log scale, for positive values with a heavy tail."""
    mean, _, high = per_token(values)
    if mean <= 0:
        return Estimate(0, 0, 0)
    factor = math.exp((high - mean) / mean)
    return Estimate(mean, mean / factor, mean * factor)


def score(values: Sequence[float]) -> Estimate:
    """Estimates a mean of values from 0 to 1. For binary ones this is Agresti-Coull."""
    return _padded(values, [0, 0, 1, 1])


def score_change(differences: Sequence[float]) -> Estimate:
    """Estimates a mean of paired differences of scores. For binary scores this is Bonett-Price."""
    return _padded(differences, [-1, 1])


def _padded(values: Sequence[float], extremes: list[float]) -> Estimate:
    """Adds `extremes` as pseudo-observations, so that equal values still give a wide interval."""
    padded = np.array([*values, *extremes])
    centre, radius = padded.mean(), stats.norm.ppf(0.975) * stats.sem(padded, ddof=0)
    low, high = np.clip([centre - radius, centre + radius], min(extremes), max(extremes))
    return Estimate(float(np.mean(values)), float(low), float(high))
