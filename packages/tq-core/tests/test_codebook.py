import pytest
import torch

from tq_core import integer_codebook, lloyd_max
from tq_core.codebook import nearest


def distortion(samples, centroids):
    return (samples - centroids[nearest(samples, centroids)]).square().mean().item()


@pytest.fixture(scope="module")
def normal():
    return torch.special.ndtri((torch.arange(10**6).double() + 0.5) / 10**6).float()


@pytest.mark.parametrize(
    ("bits", "expected"), [(1, 0.3634), (2, 0.1175), (3, 0.03454), (4, 0.0095)]
)
def test_normal_codebooks_reach_the_distortion_in_maxs_table(normal, bits, expected):
    assert distortion(normal, lloyd_max(bits)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("bits", range(1, 9))
def test_three_dimensions_give_a_uniform_codebook(bits):
    # Archimedes: one coordinate of a point on the ordinary sphere is uniform.
    midpoints = (2 * torch.arange(2**bits) + 1) / 2**bits - 1
    torch.testing.assert_close(lloyd_max(bits, 3), midpoints * 3**0.5)


@pytest.mark.parametrize("dim", [2, 5, 64, 4096])
@pytest.mark.parametrize("bits", range(1, 9))
def test_codebooks_are_ascending_and_symmetric(dim, bits):
    centroids = lloyd_max(bits, dim)
    assert (centroids.diff() > 0).all()
    assert torch.equal(centroids, -centroids.flip(0))


@pytest.mark.parametrize("bits", range(1, 5))
def test_integer_levels_cost_under_half_a_percent(normal, bits):
    codebook = integer_codebook(bits)
    assert max(codebook.levels) <= 63
    rounded = torch.tensor(codebook.levels) / codebook.spread
    assert distortion(normal, rounded) < 1.005 * distortion(normal, lloyd_max(bits))


@pytest.mark.parametrize(("bits", "dim"), [(0, 8), (9, 8), (2.5, 8), (4, 1)])
def test_bad_sizes_are_refused(bits, dim):
    with pytest.raises(ValueError, match="must be"):
        lloyd_max(bits, dim)
