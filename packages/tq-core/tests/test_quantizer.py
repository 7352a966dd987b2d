import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tq_core import TurboQuantMSE, random_rotation


def vectors(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_rotations_are_orthogonal_and_follow_their_seed():
    rotation = random_rotation(96, 3)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(96))
    assert torch.equal(rotation, random_rotation(96, 3))
    assert not torch.allclose(rotation, random_rotation(96, 4))


def test_rotations_favour_no_sign():
    corners = torch.stack([random_rotation(4, seed)[0, 0] for seed in range(400)])
    assert corners.mean().abs() < 0.1


@pytest.mark.parametrize(("bits", "expected"), [(1, 0.3634), (2, 0.1175), (3, 0.0345), (4, 0.0095)])
def test_distortion_matches_the_paper_even_on_one_hot_vectors(bits, expected):
    quantizer, x = TurboQuantMSE(512, bits), torch.eye(512)
    error = (quantizer.dequantize(quantizer.quantize(x)) - x).square().sum(-1).mean()
    assert error.item() == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(("unbiased", "slope"), [(False, 1 - 0.1175), (True, 1.0)])
def test_only_the_unbiased_scale_keeps_inner_products(unbiased, slope):
    quantizer = TurboQuantMSE(128, 2, unbiased=unbiased)
    x, queries = vectors(2000, 128), vectors(200, 128, seed=1)
    true, estimated = queries @ x.T, quantizer.inner_product(queries, quantizer.quantize(x))
    assert ((true * estimated).sum() / true.square().sum()).item() == pytest.approx(
        slope, abs=0.005
    )


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(16, 130), st.integers(-30, 30), st.booleans())
def test_any_magnitude_round_trips(dim, exponent, unbiased):
    quantizer, x = TurboQuantMSE(dim, 4, unbiased=unbiased), vectors(2, 8, dim)
    x[0, 0] = 0
    restored = quantizer.dequantize(quantizer.quantize(x * 10.0**exponent)) / 10.0**exponent
    assert not restored[0, 0].any()
    assert (restored - x).norm() < 0.13 * x.norm()


def test_nbytes_counts_codes_and_scales():
    assert TurboQuantMSE(128, 3).quantize(vectors(10, 128)).nbytes == 10 * (48 + 2)


def test_bad_input_is_refused():
    quantizer = TurboQuantMSE(8, 4)
    with pytest.raises(ValueError, match=r"\[\.\.\., 8\], got \[2, 9\]"):
        quantizer.quantize(vectors(2, 9))
    with pytest.raises(ValueError, match="NaN or infinity"):
        quantizer.quantize(torch.full((8,), torch.inf))
    with pytest.raises(ValueError, match="seed=1"):
        quantizer.dequantize(TurboQuantMSE(8, 4, seed=1).quantize(vectors(8)))
