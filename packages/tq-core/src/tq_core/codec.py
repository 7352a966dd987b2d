"""Defines segments of codes, and the per-head linear maps between vectors and segments."""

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
"""Error feedback widens the values that are rounded, so the input is first divided by this."""


@dataclass(frozen=True)
class Segment:
    """Describes `width` codes of `bits` bits each, which share some bfloat16 `scales`.

    The fused kernels support only segments with one scale.
    """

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
        """Returns the RMS to which the encoder scales a vector before rounding it to `levels`."""
        return integer_codebook(self.bits).spread / HEADROOM


def spans(segments: Sequence[Segment]) -> Iterator[tuple[Segment, slice]]:
    """Yields each segment with the slice of its columns in the mapped vector."""
    ends = itertools.accumulate(segment.width for segment in segments)
    return ((s, slice(end - s.width, end)) for s, end in zip(segments, ends, strict=True))


@dataclass(frozen=True, eq=False)
class Codec(abc.ABC):
    """Converts each head's vectors to segments and back. All tensors are contiguous float32.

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
        """Encodes `x [heads, n, dim]`.

        Returns uint8 codes `[heads, n, width]` and scales `[heads, n, count]`.
        """

    @without_autocast()
    def decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Reconstructs float32 vectors `[heads, n, dim]` from the result of `encode`."""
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
    """Rounds with error feedback, as the store kernels do. `fit_codec` creates one.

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
        """Returns the codec for the concatenation of the vectors that `codecs` encode."""

        def block_diagonal(name: str) -> torch.Tensor:
            by_head = zip(*(getattr(codec, name) for codec in codecs), strict=True)
            return torch.stack([torch.block_diag(*blocks) for blocks in by_head])

        segments = tuple(segment for codec in codecs for segment in codec.segments)
        mean = torch.cat([codec.mean for codec in codecs], 1)
        return cls(
            segments,
            mean,
            synthesis=block_diagonal("synthesis"),
            analysis=block_diagonal("analysis"),
            feedback=block_diagonal("feedback"),
            probe=block_diagonal("probe"),
        )

    @without_autocast()
    def encode(
        self, x: torch.Tensor, gains: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each vector is rounded at `gains [n]` times the usual size, which its scales undo."""
        centred = x.float() - self.mean[:, None]
        targets, probes = centred @ self.analysis, centred @ self.probe
        codes, scales = [], []
        for segment, span in spans(self.segments):
            target, probe = targets[..., span], probes[..., span]
            levels = target.new_tensor(segment.levels)
            rms = target.square().mean(-1, keepdim=True).sqrt()
            target_rms = segment.target_rms * (1 if gains is None else gains[:, None])
            pending = target * torch.where(rms > 0, target_rms / rms, 0)
            codes.append(_round_in_order(pending, levels, self.feedback[:, span, span]))
            achieved = (probe * levels[codes[-1]]).sum(-1)
            scales.append(torch.where(achieved == 0, 0, (probe * target).sum(-1) / achieved))
        return torch.cat(codes, -1).to(torch.uint8), torch.stack(scales, -1).bfloat16()


def _round_in_order(
    pending: torch.Tensor, levels: torch.Tensor, feedback: torch.Tensor
) -> torch.Tensor:
    """Rounds with error feedback, as in GPTQ (Frantar et al., 2022) and LDLQ (Chee et al., 2023).

    Each coordinate's rounding error is spread over the later ones. Returns the codes.
    """
    codes = []
    for i in range(pending.shape[-1]):
        codes.append(nearest(pending[..., i], levels))
        error = pending[..., i] - levels[codes[-1]]
        pending = pending - error[..., None] * feedback[:, None, i]
    return torch.stack(codes, -1)
