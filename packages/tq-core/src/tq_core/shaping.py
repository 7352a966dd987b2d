"""Fits a codec to each head's statistics, so that its errors fall where they cost the least.

The codec centres the vectors, balances their covariance against the error metric, and shapes the
rounding noise by error feedback.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tq_core.codec import Segment, ShapedCodec, spans
from tq_core.precision import without_autocast
from tq_core.rotation import random_rotation

STATISTICS_DAMPING = 0.01
FEEDBACK_DAMPING = {1: 0.3, 2: 0.1, 3: 0.05, 4: 0.03}
"""The keys are bit counts. Coarse codebooks have little room for error feedback, so get less."""
WHITENING = 0.25
"""Balanced coordinates are multiplied by `variance ** -WHITENING`.

A value of 0.5 would be optimal for vectors that follow the statistics exactly. A smaller one is
safer for vectors that do not.
"""


@dataclass(frozen=True, eq=False)
class Statistics:
    """Holds each head's `mean [heads, dim]`, and its `covariance` and `metric [heads, dim, dim]`.

    An error `e` in a vector costs `e @ metric @ e`. For attention keys the metric is the queries'
    second moment; for values it is the Gram matrix of the output projection.
    """

    mean: torch.Tensor
    covariance: torch.Tensor
    metric: torch.Tensor

    def __post_init__(self) -> None:
        shapes = [tuple(tensor.shape) for tensor in vars(self).values()]
        if self.mean.ndim != 2 or shapes[1:] != [(*shapes[0], shapes[0][1])] * 2:
            raise ValueError(f"expected [heads, dim] and twice [heads, dim, dim], got {shapes}")
        if not all(tensor.isfinite().all() for tensor in vars(self).values()):
            raise ValueError("the statistics hold NaN or infinity")

    @classmethod
    @without_autocast()
    def measure(
        cls, samples: torch.Tensor, metric: torch.Tensor, weights: torch.Tensor | None = None
    ) -> "Statistics":
        """Returns CPU statistics of `samples [heads, n, dim]` with `weights [heads, n]`."""
        samples = samples.float()
        weights = torch.ones_like(samples[..., 0]) if weights is None else weights
        shares = (weights / weights.sum(1, keepdim=True))[..., None]
        mean = (samples * shares).sum(1)
        centred = samples - mean[:, None]
        covariance = (centred * shares).mT @ centred
        return cls(mean.cpu(), covariance.cpu(), metric.float().cpu())

    def cost(self) -> float:
        """Returns the cost, over all heads, of errors as large as the balanced vectors."""
        # Use the symmetric form of `covariance @ metric`, whose solver converges on any input.
        variances, axes = torch.linalg.eigh(self.covariance.double())
        root = axes * variances.clamp_min(0).sqrt()[:, None]
        squares = torch.linalg.eigvalsh(root.mT @ self.metric.double() @ root)
        return (squares.clamp_min(0).sqrt().sum(1).square().sum() / self.mean.shape[1]).item()

    @classmethod
    def pool(cls, parts: Sequence["Statistics"]) -> "Statistics":
        """Combines the statistics of several equally large samples."""
        means = torch.stack([part.mean for part in parts], 1)
        between = cls.measure(means, torch.stack([part.metric for part in parts]).mean(0))
        within = torch.stack([part.covariance for part in parts]).mean(0)
        return cls(between.mean, between.covariance + within, between.metric)


def _normalised(matrix: torch.Tensor) -> torch.Tensor:
    """Scales each head's matrix so that the mean of its diagonal is one."""
    mean_diagonal = matrix.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    return matrix / mean_diagonal.clamp_min(torch.finfo(matrix.dtype).tiny)


def _damped_factor(matrix: torch.Tensor) -> torch.Tensor:
    """Returns a Cholesky factor. Each channel is damped by its own size, so outliers swamp none."""
    matrix = _normalised(matrix.double())
    damping = STATISTICS_DAMPING * matrix.diagonal(dim1=1, dim2=2) + 1e-7
    return torch.linalg.cholesky(matrix + damping.diag_embed())


def fit_codec(statistics: Statistics, segments: Sequence[Segment], seed: int = 0) -> ShapedCodec:
    """Returns a codec whose segments take the directions in descending order of importance."""
    dim = statistics.mean.shape[1]
    if (width := sum(segment.width for segment in segments)) != dim:
        raise ValueError(
            f"the segments are {width} wide in all, but the vectors have {dim} entries"
        )
    if any(segment.bits not in FEEDBACK_DAMPING for segment in segments):
        raise ValueError(f"a shaped segment has 1 to 4 bits: {list(segments)}")
    # Balancing, as in Moore's balanced realisations (1981): covariance and metric both become
    # diag(spectrum). Partial whitening then moves some of the spectrum from one to the other.
    covariance_factor = _damped_factor(statistics.covariance)
    metric_factor = _damped_factor(statistics.metric)
    left, spectrum, _ = torch.linalg.svd(covariance_factor.mT @ metric_factor)
    spectrum = spectrum / spectrum.mean(1, keepdim=True)
    basis = torch.linalg.solve(covariance_factor.mT, left) * spectrum[:, None] ** (0.5 - WHITENING)
    weights = spectrum ** (1 + 2 * WHITENING)

    analysis, probe, feedback = (torch.zeros_like(basis) for _ in range(3))
    for segment, span in spans(segments):
        rotation = random_rotation(segment.width, seed).double()
        metric = _normalised(rotation.T @ (weights[:, span, None] * rotation))
        identity = torch.eye(segment.width, dtype=torch.float32, device="cpu")
        metric += FEEDBACK_DAMPING[segment.bits] * identity
        factor = torch.linalg.cholesky(torch.linalg.inv(metric), upper=True)
        feedback[:, span, span] = (factor / factor.diagonal(dim1=1, dim2=2)[..., None]).triu(1)
        analysis[..., span] = basis[..., span] @ rotation
        probe[..., span] = analysis[..., span] @ metric
    tensors = statistics.mean, torch.linalg.inv(analysis), analysis, feedback, probe
    return ShapedCodec(tuple(segments), *(tensor.float().contiguous() for tensor in tensors))
