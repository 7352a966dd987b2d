"""Lists the problem sizes that `tq bench kernels` times, and the speed-ups that it aims for."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

BIT_WIDTHS = (4, 3, 2)


class AttentionCase(NamedTuple):
    batch: int
    tokens: int
    head_dim: int
    num_kv_heads: int = 8
    queries_per_kv: int = 4
    longest: int | None = None
    """If this is given, the first request has this many tokens instead of `tokens`."""

    @property
    def lengths(self) -> list[int]:
        return [self.longest or self.tokens] + [self.tokens] * (self.batch - 1)

    @property
    def num_heads(self) -> int:
        return self.num_kv_heads * self.queries_per_kv

    @property
    def elements(self) -> int:
        """Counts the elements of all cached keys and values."""
        return 2 * sum(self.lengths) * self.num_kv_heads * self.head_dim

    def __str__(self) -> str:
        sizes = f"{self.batch} x {self.tokens:,}"
        if self.longest:
            sizes = f"{self.longest:,} and {self.batch - 1} x {self.tokens:,}"
        return f"{sizes} tokens, {self.num_heads}/{self.num_kv_heads} heads of {self.head_dim}"


class SpeedupTarget(NamedTuple):
    over_uncompressed: float
    over_fp8: float | None = None


@dataclass(frozen=True)
class KernelSuite:
    """Holds the cases of each section of the benchmark."""

    decode: tuple[AttentionCase, ...]
    skewed: AttentionCase
    scaling: tuple[AttentionCase, ...]
    sweep: tuple[AttentionCase, ...]
    prefill: AttentionCase
    prefill_chunk: int
    cold_bytes: int
    """Copies of the data are added up to this size, so that they overflow the last-level cache."""
    targets: dict[int, SpeedupTarget]
    """The keys are bit widths."""


LATENCY_CASE = AttentionCase(1, 1024, 128)
"""Kernel launches take most of this case's time, so its target is a difference, not a ratio."""
SKEW_TARGET = 1.2
GPU_CASE_TARGETS = {
    AttentionCase(1, 8192, 128): {4: 0.9},
    AttentionCase(1, 32768, 128): {4: 1.8},
    AttentionCase(8, 8192, 128): {4: 2.3},
    AttentionCase(64, 2048, 128): {4: 2.9},
    AttentionCase(64, 32768, 128): {4: 3.7, 3: 4.4},
}
"""On a GPU these speed-ups, by case and bit width, replace the suite's `over_uncompressed`."""

_CPU_TARGET = SpeedupTarget(6 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 4)
CPU = KernelSuite(
    decode=tuple(AttentionCase(1, tokens, dim) for dim in (128, 64) for tokens in (8192, 32768)),
    skewed=AttentionCase(32, 1024, 128, longest=32768),
    scaling=tuple(AttentionCase(1, tokens, 128, num_kv_heads=2) for tokens in (20_000, 200_000)),
    sweep=(),
    prefill=AttentionCase(1, 4096, 128, num_kv_heads=2),
    prefill_chunk=512,
    cold_bytes=128 << 20,
    targets=dict.fromkeys(BIT_WIDTHS, _CPU_TARGET),
)
GPU = KernelSuite(
    decode=(
        *GPU_CASE_TARGETS,
        AttentionCase(32, 8192, 128),
        AttentionCase(2, 131_072, 128),
        AttentionCase(256, 1024, 128),
        LATENCY_CASE,
    ),
    skewed=AttentionCase(256, 1024, 128, longest=131_072),
    scaling=(),
    sweep=(AttentionCase(32, 8192, 128),),
    prefill=AttentionCase(1, 32768, 128),
    prefill_chunk=8192,
    cold_bytes=512 << 20,
    targets={4: SpeedupTarget(3, 1.5), 3: SpeedupTarget(3.7, 1.9), 2: SpeedupTarget(4.5, 2.3)},
)
_TINY = AttentionCase(2, 128, 32, num_kv_heads=1)
REHEARSAL = KernelSuite(
    decode=(_TINY, LATENCY_CASE),
    skewed=_TINY._replace(longest=512),
    scaling=(_TINY,),
    sweep=(_TINY,),
    prefill=_TINY._replace(batch=1),
    prefill_chunk=64,
    cold_bytes=0,
    targets=GPU.targets,
)
