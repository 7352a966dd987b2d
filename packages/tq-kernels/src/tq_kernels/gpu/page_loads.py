"""Loads one segment's packed codes and scales from a page, for attention and for `read`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tq_kernels.gpu.lookup import parts_of, planes_of
from tq_kernels.gpu.memory import padded


class PageSlots(NamedTuple):
    """Selects the tokens `first + offsets` of a page.

    `first` is kept apart so that `offsets` is the same in every iteration of a loop.
    """

    first: Any
    offsets: Any


@triton.constexpr_function
def num_columns(place: tl.constexpr) -> int:
    """Returns the number of byte columns in one plane of a segment."""
    return place.width // parts_of(place.bits)


@triton.jit
def load_planes(
    page: tl.tensor, slots: PageSlots, columns: tl.tensor, in_bounds: tl.tensor, PLACE: tl.constexpr
) -> tl.tuple:
    """Loads the given tokens and byte columns from each plane of a segment."""
    first = page + slots.first * PLACE.token_stride
    offsets = PLACE.offset + slots.offsets * PLACE.token_stride + columns * PLACE.byte_stride
    planes = ()
    for plane in tl.static_range(planes_of(PLACE.bits)):
        planes += (
            tl.load(
                first + (offsets + plane * num_columns(PLACE) * PLACE.byte_stride), in_bounds, 0
            ),
        )
    return planes


@triton.jit
def load_key_planes(page: tl.tensor, slots: PageSlots, PLACE: tl.constexpr) -> tl.tuple:
    """Loads each plane as `[tokens, columns]`."""
    columns = tl.arange(0, padded(num_columns(PLACE)))[None, :]
    return load_planes(
        page,
        PageSlots(slots.first, slots.offsets[:, None]),
        columns,
        columns < num_columns(PLACE),
        PLACE,
    )


@triton.jit
def load_value_planes(page: tl.tensor, slots: PageSlots, PLACE: tl.constexpr) -> tl.tuple:
    """Loads each plane as `[columns, tokens]`."""
    columns = tl.arange(0, padded(num_columns(PLACE)))[:, None]
    return load_planes(
        page,
        PageSlots(slots.first, slots.offsets[None, :]),
        columns,
        columns < num_columns(PLACE),
        PLACE,
    )


@triton.jit
def load_scales(page: tl.tensor, slots: PageSlots, PLACE: tl.constexpr) -> tl.tensor:
    """Loads the tokens' bfloat16 scales for one segment, as float32."""
    pairs = tl.load(
        (page + PLACE.scale_offset).to(tl.pointer_type(tl.uint32)) + slots.first + slots.offsets
    )
    bits = pairs & 0xFFFF0000 if PLACE.scale_half else pairs << 16
    return bits.to(tl.float32, bitcast=True)
