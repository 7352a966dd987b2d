import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tq_core import pack, unpack


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 8), st.data())
def test_packing_is_a_tight_little_endian_stream(bits, data):
    codes = data.draw(st.lists(st.integers(0, 2**bits - 1), min_size=1, max_size=70))
    stream = sum(code << i * bits for i, code in enumerate(codes))
    packed = pack(torch.tensor(codes), bits)
    assert bytes(packed.tolist()) == stream.to_bytes((len(codes) * bits + 7) // 8, "little")
    assert unpack(packed, bits, len(codes)).tolist() == codes


@pytest.mark.parametrize("shape", [(0, 5), (2, 3, 11)])
def test_leading_dimensions_are_kept(shape):
    codes = torch.randint(8, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    assert torch.equal(unpack(pack(codes, 3), 3, shape[-1]), codes)


def test_a_wrong_length_is_refused():
    with pytest.raises(ValueError, match="take 3 bytes, not 4"):
        unpack(torch.zeros(4, dtype=torch.uint8), 3, 8)
