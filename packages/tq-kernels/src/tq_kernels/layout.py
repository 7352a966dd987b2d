"""Defines the bytes of a page, which holds `PAGE_TOKENS` tokens of one KV head.

Kernels, allocators and memory reports all derive their sizes and offsets from this module.

A page holds, in order:

- each value segment, as `[code_bytes, PAGE_TOKENS]`;
- each key segment, as `[PAGE_TOKENS, code_bytes]`;
- the bfloat16 scales, keys' first, in pairs: `[pairs, PAGE_TOKENS, 2]`.

So the axis that attention sums over is contiguous in both keys and values. The CPU kernels read 16
columns at a time, and what follows a segment must cover that; only the tiniest pages need padding.

A token's `code_bytes` are one or more equal *planes*. One byte from the same *column* of each plane
holds `parts` consecutive codes. `FIELDS` says where their bits are.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tq_core import Segment
from tq_core.codec import spans

PAGE_TOKENS = 64
PAIR_BYTES = 4 * PAGE_TOKENS
MAX_SEGMENTS = 4
MAX_WIDTH = 512
WIDTH_MULTIPLE = 16

LEVEL_BIAS = 64
"""This is added to the levels for instructions that need them unsigned."""


class Field(NamedTuple):
    plane: int
    shift: int
    mask: int


FIELDS: dict[int, tuple[tuple[Field, ...], ...]] = {
    4: ((Field(0, 0, 0xFF),),),
    3: (
        *((Field(plane, 0, 0x77),) for plane in range(3)),
        (Field(0, 3, 0x11), Field(1, 2, 0x22), Field(2, 1, 0x44)),
    ),
    2: tuple((Field(0, shift, 0x33),) for shift in (0, 2)),
    1: tuple((Field(0, shift, 0x11),) for shift in range(4)),
}
"""`FIELDS[bits][i]` locates the bits of parts `2i` and `2i + 1`.

OR together each field's `(plane >> shift) & mask` to get a byte whose low nibble is part `2i` and
whose high nibble is part `2i + 1`. The table look-up instructions take nibbles.
"""


def num_parts(bits: int) -> int:
    return 2 * len(FIELDS[bits])


def num_planes(bits: int) -> int:
    return num_parts(bits) * bits // 8


def to_planes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs uint8 codes `[..., width]` into planes `[..., code_bytes]`."""
    nibbles = codes.unflatten(-1, (-1, len(FIELDS[bits]), 2))
    pairs = nibbles[..., 0] | nibbles[..., 1] << 4
    planes = [torch.zeros_like(pairs[..., 0]) for _ in range(num_planes(bits))]
    for pair, fields in zip(pairs.unbind(-1), FIELDS[bits], strict=True):
        for plane, shift, mask in fields:
            planes[plane] |= (pair & mask) << shift
    return torch.cat(planes, -1)


def from_planes(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """Reverses `to_planes`."""
    planes = packed.chunk(num_planes(bits), -1)
    parts = []
    for fields in FIELDS[bits]:
        pair = functools.reduce(torch.bitwise_or, (planes[p] >> s & m for p, s, m in fields))
        parts += [pair & 15, pair >> 4]
    return torch.stack(parts, -1).flatten(-2)


class Placement(NamedTuple):
    """Locates one segment in a page. Offsets are in bytes from the start of the page."""

    width: int
    bits: int
    start: int
    """The segment starts at this coordinate of the mapped vector."""
    offset: int
    token_stride: int
    byte_stride: int
    scale_offset: int
    """The pair at this offset holds token 0's first scale. Later tokens follow every 4 bytes."""
    scale_half: int
    """The scale is the first (0) or the second (1) bfloat16 of its pair."""


@dataclass(frozen=True)
class PageLayout:
    """Computes the size of a page, and the place in it of each key and value segment."""

    keys: tuple[Segment, ...]
    values: tuple[Segment, ...]
    latent: bool = False
    """If true, the values are the keys' leading segments and are stored once, as in MLA."""

    def __post_init__(self) -> None:
        if self.latent and self.values != self.keys[: len(self.values)]:
            raise ValueError("latent values must be the keys' leading segments")
        for segments in self.keys, self.values:
            if not 1 <= len(segments) <= MAX_SEGMENTS:
                raise ValueError(f"a vector has 1 to {MAX_SEGMENTS} segments, not {len(segments)}")
            for segment in segments:
                if segment.bits not in FIELDS:
                    raise ValueError(f"a segment has 1 to 4 bits, not {segment.bits}")
                if segment.width % WIDTH_MULTIPLE or not 0 < segment.width <= MAX_WIDTH:
                    raise ValueError(
                        f"a head or segment size must be a multiple of {WIDTH_MULTIPLE} up to "
                        f"{MAX_WIDTH}, not {segment.width}"
                    )

    @functools.cached_property
    def token_bytes(self) -> int:
        pairs = (_scales(self.keys + self._own_values) + 1) // 2
        tail = max(_code_bytes(self.keys) + 4 * pairs, _overrun(self._own_values))
        return _code_bytes(self._own_values) + tail

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * self.token_bytes

    @functools.cached_property
    def key_placements(self) -> tuple[Placement, ...]:
        return self._place(self.keys, _code_bytes(self._own_values), 0, token_major=True)

    @functools.cached_property
    def value_placements(self) -> tuple[Placement, ...]:
        if self.latent:
            return self.key_placements[: len(self.values)]
        return self._place(self.values, 0, _scales(self.keys), token_major=False)

    @property
    def _own_values(self) -> tuple[Segment, ...]:
        return () if self.latent else self.values

    def _place(
        self, segments: tuple[Segment, ...], bytes_before: int, first_scale: int, token_major: bool
    ) -> tuple[Placement, ...]:
        scales = PAGE_TOKENS * _code_bytes(self.keys + self._own_values)
        placements = []
        for i, (segment, span) in enumerate(spans(segments)):
            pair, half = divmod(first_scale + _scales(segments[:i]), 2)
            placements.append(
                Placement(
                    width=segment.width,
                    bits=segment.bits,
                    start=span.start,
                    offset=PAGE_TOKENS * (bytes_before + _code_bytes(segments[:i])),
                    token_stride=segment.code_bytes if token_major else 1,
                    byte_stride=1 if token_major else PAGE_TOKENS,
                    scale_offset=scales + pair * PAIR_BYTES,
                    scale_half=half,
                )
            )
        return tuple(placements)


def _code_bytes(segments: tuple[Segment, ...]) -> int:
    return sum(segment.code_bytes for segment in segments)


def _scales(segments: tuple[Segment, ...]) -> int:
    return sum(segment.scales for segment in segments)


def _overrun(values: tuple[Segment, ...]) -> int:
    """Returns the bytes per token that the CPU kernels may read past a value segment's end."""
    return max((-(segment.width // num_parts(segment.bits)) % 16 for segment in values), default=0)
