import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tq_core import Segment
from tq_kernels import PAGE_TOKENS, PageLayout
from tq_kernels.layout import FIELDS, from_planes, to_planes

segment = st.builds(
    Segment, st.integers(1, 32).map(lambda n: 16 * n), st.sampled_from(list(FIELDS))
)
segments = st.lists(segment, min_size=1, max_size=2).map(tuple)


@settings(derandomize=True, deadline=None)
@given(segment, st.integers(0, 1000))
def test_planes_hold_every_code_in_exactly_its_bits(segment, seed):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(2**segment.bits, (3, segment.width), generator=generator).byte()
    planes = to_planes(codes, segment.bits)
    assert 8 * planes.shape[-1] == segment.width * segment.bits
    assert torch.equal(from_planes(planes, segment.bits), codes)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(segments, segments)
def test_placements_tile_the_page(keys, values):
    layout = PageLayout(keys, values)
    uses = torch.zeros(layout.page_bytes)
    tokens = torch.arange(PAGE_TOKENS)[:, None]
    for place in layout.key_placements + layout.value_placements:
        code_bytes = torch.arange(place.width * place.bits // 8)
        uses[place.offset + tokens * place.token_stride + code_bytes * place.byte_stride] += 1
        uses[place.scale_offset + 4 * tokens + 2 * place.scale_half + torch.arange(2)] += 1
    assert uses.max() == 1
    unused = (uses == 0).sum() / PAGE_TOKENS
    assert unused == 2 * (len(keys + values) % 2) or sum(s.code_bytes for s in keys) < 12


def test_four_bits_at_head_size_128_take_132_bytes_a_token():
    assert PageLayout((Segment(128, 4),), (Segment(128, 4),)).token_bytes == 132


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ((), "1 to 4 segments"),
        ((Segment(72, 4),), "multiple of 16"),
        ((Segment(64, 5),), "1 to 4 bits"),
    ],
)
def test_unsupported_segments_are_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        PageLayout(keys, (Segment(64, 4),))
