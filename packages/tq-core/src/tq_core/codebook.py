"""Computes Lloyd-Max scalar codebooks for one coordinate of a randomly rotated vector."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize, special, stats

from tq_core.packing import check_bits

Floats = NDArray[np.float64]

MAX_LEVEL = 63
"""Integer centroids fit seven bits, so that one table serves every byte-shuffle instruction."""


def _cell_moments(centroids: Floats, dim: int | None) -> tuple[Floats, Floats]:
    """Returns the probability and the first moment of each centroid's cell."""
    edges = (centroids[1:] + centroids[:-1]) / 2
    if dim is None:
        below, moment_above = stats.norm.cdf(edges), stats.norm.pdf(edges)
    else:
        shape, x = (dim - 1) / 2, np.clip(edges / math.sqrt(dim), -1, 1)
        below = special.betainc(shape, shape, (x + 1) / 2)
        moment_above = (
            math.sqrt(dim) * (1 - x * x) ** shape / (2 * shape * special.beta(0.5, shape))
        )
    return np.diff(np.r_[0, below, 1]), -np.diff(np.r_[0, moment_above, 0])


@functools.cache
def _solve(bits: int, dim: int | None) -> Floats:
    def lloyd_step(centroids: Floats) -> Floats:
        mass, moment = _cell_moments(centroids, dim)
        return moment / mass

    # Panter and Dite: centroids are nearly spread as the cube root of the density.
    quantiles = (np.arange(2**bits) + 0.5) / 2**bits
    if dim is None:
        start = math.sqrt(3) * stats.norm.ppf(quantiles)
    else:
        shape = (dim + 3) / 6
        start = math.sqrt(dim) * (2 * special.betaincinv(shape, shape, quantiles) - 1)
    # Plain iteration needs about 4^bits steps; a root finder reaches the same fixed point at once.
    centroids = optimize.fsolve(lambda c: lloyd_step(c) - c, lloyd_step(start), xtol=1e-9)
    return (centroids - centroids[::-1]) / 2


def lloyd_max(bits: int, dim: int | None = None) -> torch.Tensor:
    """Returns the `2**bits` ascending float32 centroids for a coordinate of unit variance.

    The coordinate is that of a uniform point on a sphere in `dim` dimensions (the paper's Lemma 1),
    or its limit, the standard normal, when `dim` is None.
    """
    check_bits(bits)
    if dim is not None and dim < 2:
        raise ValueError(f"dim must be at least 2, not {dim}")
    return torch.tensor(_solve(bits, dim), dtype=torch.float32, device="cpu")


@dataclass(frozen=True)
class IntegerCodebook:
    """Holds ascending integer `levels` that suit normal input of standard deviation `spread`."""

    levels: tuple[int, ...]
    spread: float


@functools.cache
def integer_codebook(bits: int) -> IntegerCodebook:
    """Returns the normal Lloyd-Max codebook, scaled and rounded to integers with least error."""
    if not 1 <= bits <= 4:
        raise ValueError(f"integer codebooks have 1 to 4 bits, not {bits}")
    centroids = _solve(bits, None)

    def distortion(spread: float) -> float:
        rounded = np.round(centroids * spread) / spread
        mass, moment = _cell_moments(rounded, None)
        return float(1 - 2 * rounded @ moment + rounded**2 @ mass)

    spread = float(min(np.linspace(0.75, 1, 64) * MAX_LEVEL / centroids[-1], key=distortion))
    return IntegerCodebook(tuple(int(level) for level in np.round(centroids * spread)), spread)


def nearest(x: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
    """Returns the index of the nearest of the ascending `centroids`. Ties go to the larger."""
    return torch.bucketize(x.contiguous(), (centroids[1:] + centroids[:-1]) / 2, right=True)
