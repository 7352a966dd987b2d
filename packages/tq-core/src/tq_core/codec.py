"""Segments, and the per-head linear maps between vectors and them."""

import abc
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from tq_core.codebook import integer_codebook, nearest
from tq_core.packing import packed_bytes
from tq_core.precision import without_autocast

HEADROOM = 1.05
"""Fed-forward errors widen what is rounded, so the input is narrowed by this factor."""


@dataclass(frozen=True)
class Segment:
    """`width` codes of `bits` bits each, with their bfloat16 `scales`. The kernels take one."""

    width: int
    bits: int
    scales: int = 1

    @property
    def code_bytes(self) -> int:
        return packed_bytes(self.width, self.bits)

    @property
    def levels(self) -> tuple[int, ...]:
        return integer_codebook(self.bits).levels

    @property
    def target_rms(self) -> float:
        """The size to which the encoder brings a vector before rounding it to `levels`."""
        return integer_codebook(self.bits).spread / HEADROOM


def spans(segments: Sequence[Segment]) -> Iterator[tuple[Segment, slice]]:
    """Each segment with its columns in the mapped vector."""
    ends = itertools.accumulate(segment.width for segment in segments)
    return ((s, slice(end - s.width, end)) for s, end in zip(segments, ends, strict=True))


@dataclass(frozen=True, eq=False)
class Codec(abc.ABC):
    """How each head's vectors become segments and back. All tensors are contiguous float32.

    With `width` the segments' total, a vector is its scaled levels times
    `synthesis [heads, width, dim]`, plus `mean [heads, dim]`. The transpose of `synthesis` maps
    queries, so scores need no reconstruction.
    """

    segments: tuple[Segment, ...]
    mean: torch.Tensor
    synthesis: torch.Tensor

    @property
    def dim(self) -> int:
        return self.mean.shape[1]

    @property
    def width(self) -> int:
        return self.synthesis.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def to(self, device: torch.device | str) -> Self:
        moved: dict[str, Any] = {
            name: tensor.to(device) for name, tensor in self._tensors().items()
        }
        return replace(self, **moved)

    @abc.abstractmethod
    def encode(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """`[heads, n, dim]` as uint8 codes `[heads, n, width]` and scales `[heads, n, count]`."""

    @without_autocast()
    def decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """The float32 vectors, `[heads, n, dim]`, that `encode`'s result stands for."""
        parts = [
            self.mean.new_tensor(segment.levels)[codes[..., span].int()] * scales[..., i, None]
            for i, (segment, span) in enumerate(spans(self.segments))
        ]
        return torch.cat(parts, -1) @ self.synthesis + self.mean[:, None]

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {
            name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)
        }


@dataclass(frozen=True, eq=False)
class ShapedCodec(Codec):
    """The codec that the store kernels implement. `fit_codec` makes one.

    - `analysis [heads, dim, width]` gives the target, `(x - mean) @ analysis`.
    - `feedback [heads, width, width]` is strictly upper triangular: row `i` spreads coordinate
      `i`'s rounding error over the later coordinates of its segment.
    - `probe [heads, dim, width]` gives the direction along which the scale leaves no error.
    """

    analysis: torch.Tensor
    feedback: torch.Tensor
    probe: torch.Tensor

    @classmethod
    def join(cls, codecs: Sequence["ShapedCodec"]) -> "ShapedCodec":
        """The codec of vectors that are those of `codecs`, side by side."""

        def diagonal(name: str) -> torch.Tensor:
            by_head = zip(*(getattr(codec, name) for codec in codecs), strict=True)
            return torch.stack([torch.block_diag(*blocks) for blocks in by_head])

        segments = tuple(segment for codec in codecs for segment in codec.segments)
        mean = torch.cat([codec.mean for codec in codecs], 1)
        return cls(segments, mean, *map(diagonal, ("synthesis", "analysis", "feedback", "probe")))

    @without_autocast()
    def encode(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        centred = x.float() - self.mean[:, None]
        targets, probes = centred @ self.analysis, centred @ self.probe
        codes, scales = [], []
        for segment, span in spans(self.segments):
            target, probe = targets[..., span], probes[..., span]
            levels = target.new_tensor(segment.levels)
            rms = target.square().mean(-1, keepdim=True).sqrt()
            pending = target * torch.where(rms > 0, segment.target_rms / rms, 0)
            codes.append(_round_in_order(pending, levels, self.feedback[:, span, span]))
            achieved = (probe * levels[codes[-1]]).sum(-1)
            scales.append(torch.where(achieved == 0, 0, (probe * target).sum(-1) / achieved))
        return torch.cat(codes, -1).to(torch.uint8), torch.stack(scales, -1).bfloat16()


def _round_in_order(
    pending: torch.Tensor, levels: torch.Tensor, feedback: torch.Tensor
) -> torch.Tensor:
    """The error feedback of GPTQ (Frantar et al., 2022) and LDLQ (Chee et al., 2023)."""
    codes = []
    for i in range(pending.shape[-1]):
        codes.append(nearest(pending[..., i], levels))
        error = pending[..., i] - levels[codes[-1]]
        pending = pending - error[..., None] * feedback[:, None, i]
    return torch.stack(codes, -1)
