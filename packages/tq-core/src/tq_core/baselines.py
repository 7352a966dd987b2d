"""Wraps Algorithm 2 and min/max groups as codecs, so that a KV cache can use them as baselines."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tq_core.codebook import integer_codebook, nearest
from tq_core.codec import Codec, Segment, spans
from tq_core.groups import GroupQuantizer
from tq_core.precision import without_autocast
from tq_core.rotation import random_rotation
from tq_core.shaping import Statistics
from tq_core.turboquant import qjl_gain, random_sketch


@dataclass(frozen=True, eq=False)
class ProdCodec(Codec):
    """Applies Algorithm 2 to each set of channels, as two segments: codes and residual signs.

    `analysis [heads, dim, dim]` sorts the channels into their sets and rotates each; `sketch` is
    block diagonal. The centroids are the kernels' integer ones.
    """

    analysis: torch.Tensor
    sketch: torch.Tensor

    @classmethod
    @without_autocast()
    def fit(cls, statistics: Statistics, sets: Sequence[Segment], seed: int) -> "ProdCodec":
        """Assigns channels to `sets` by descending energy. Their `bits` include the sign."""
        energy = statistics.covariance.diagonal(dim1=1, dim2=2) + statistics.mean.square()
        rotation = torch.block_diag(*(random_rotation(s.width, seed) for s in sets))
        analysis = rotation[energy.argsort(dim=1, descending=True, stable=True).argsort(1)]
        sketches = [random_sketch(s.width, seed) for s in sets]
        rows = []
        for inverse, sketch in zip(
            analysis.mT.split([s.width for s in sets], 1), sketches, strict=True
        ):
            rows += [inverse, sketch.T @ inverse]
        segments = tuple(Segment(s.width, bits) for s in sets for bits in (s.bits - 1, 1))
        mean = torch.zeros_like(statistics.mean)
        return cls(segments, mean, torch.cat(rows, 1), analysis, torch.block_diag(*sketches))

    @without_autocast()
    def encode(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rotated, codes, scales = x.float() @ self.analysis, [], []
        for (coarse, span), signs in zip(
            spans(self.segments[::2]), self.segments[1::2], strict=True
        ):
            target, levels = rotated[..., span], rotated.new_tensor(coarse.levels)
            scale = target.square().mean(-1).sqrt() / integer_codebook(coarse.bits).spread
            indices = nearest(target / torch.where(scale > 0, scale, 1)[..., None], levels)
            residual = target - levels[indices] * scale.bfloat16()[..., None]
            codes += [indices, residual @ self.sketch[span, span] >= 0]
            scales += [scale, residual.norm(dim=-1) * qjl_gain(signs.width) / signs.levels[1]]
        return torch.cat(codes, -1).to(torch.uint8), torch.stack(scales, -1).bfloat16()


@dataclass(frozen=True, eq=False)
class GroupCodec(Codec):
    """Stores one segment with a minimum and a step for each group, and applies no linear map."""

    quantizer: GroupQuantizer

    @classmethod
    def fit(cls, statistics: Statistics, bits: int, group_size: int) -> "GroupCodec":
        num_heads, dim = statistics.mean.shape
        segment = Segment(dim, bits, scales=2 * -(-dim // group_size))
        mean = torch.zeros_like(statistics.mean)
        empty_synthesis = statistics.mean.new_empty(num_heads, dim, 0)
        return cls((segment,), mean, empty_synthesis, GroupQuantizer(dim, bits, group_size))

    def encode(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.quantizer.round(x.float())

    def decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return self.quantizer.restore(codes, scales)
