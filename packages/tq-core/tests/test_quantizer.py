import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tq_core import GroupQuantizer, OutlierSplit, TurboQuantMSE, TurboQuantProd, random_rotation

QUANTIZERS = {
    "mse": lambda dim: TurboQuantMSE(dim, 3),
    "unbiased-fast": lambda dim: TurboQuantMSE(dim, 4, unbiased=True, rotation="fast"),
    "prod": lambda dim: TurboQuantProd(dim, 5),
    "split-prod": lambda dim: OutlierSplit(dim, 4.5),
    "split-mse": lambda dim: OutlierSplit(
        dim, 3.5, outliers=range(dim - round(dim / 2), dim), variant="mse"
    ),
    "groups": lambda dim: GroupQuantizer(dim, 4, 16),
}


def vectors(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def relative_error(quantizer, x):
    return ((quantizer.dequantize(quantizer.quantize(x)) - x).norm() / x.norm()).item()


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


@pytest.mark.parametrize("dim", [200, 257, 1536])
def test_the_fast_rotation_is_as_good_as_qr_on_awkward_vectors(dim):
    steps = torch.arange(dim)
    families = [
        torch.eye(dim),
        torch.eye(dim) + torch.eye(dim).roll(dim // 2, 1),
        torch.cos(2 * torch.pi * steps * steps[:, None] / dim),
        (steps % (steps[:, None] + 1) == 0).float(),
    ]
    for x in map(torch.nn.functional.normalize, families):
        errors = {
            rotation: sum(
                relative_error(TurboQuantMSE(dim, 2, s, rotation=rotation), x) ** 2
                for s in range(seeds)
            )
            / seeds
            for rotation, seeds in (("qr", 1), ("fast", 64 if dim < 1000 else 8))
        }
        assert errors["fast"] < 1.04 * max(errors["qr"], 0.1175)


@pytest.mark.parametrize("name", QUANTIZERS)
@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(16, 130), st.integers(-20, 20), st.lists(st.integers(0, 3), max_size=3))
def test_any_shape_and_magnitude_round_trips(name, dim, exponent, leading):
    quantizer, x = QUANTIZERS[name](dim), vectors(*leading, dim)
    codes = quantizer.quantize(x * 10.0**exponent)
    restored = quantizer.dequantize(codes) / 10.0**exponent
    assert restored.shape == x.shape
    assert (restored - x).norm() <= 0.5 * x.norm()
    assert not quantizer.dequantize(quantizer.quantize(0 * x)).any()
    queries = vectors(2, 3, dim, seed=1)
    products = quantizer.inner_product(queries, codes) / 10.0**exponent
    torch.testing.assert_close(products, torch.inner(queries, restored), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("dim", [2, 3, 200, 4096])
@pytest.mark.parametrize("bits", range(1, 9))
def test_every_width_packs_tightly_and_meets_the_upper_bound(dim, bits):
    quantizer, x = TurboQuantMSE(dim, bits), vectors(200_000 // dim, dim)
    scale_bytes = 2 if bits <= 6 else 4
    assert quantizer.quantize(x).nbytes == len(x) * (-(-dim * bits // 8) + scale_bytes)
    assert relative_error(quantizer, x) ** 2 < 1.03 * 3**0.5 * torch.pi / 2 * 4**-bits


@pytest.mark.parametrize(("bits", "expected"), [(1, 1.571), (2, 0.571), (3, 0.185), (4, 0.054)])
def test_algorithm_2_has_the_papers_variance(bits, expected):
    quantizer = TurboQuantProd(512, bits)
    assert relative_error(quantizer, vectors(500, 512)) ** 2 == pytest.approx(expected, rel=0.03)
    assert quantizer.quantize(vectors(512)).packed.numel() == 512 * bits // 8


@pytest.mark.parametrize("bits", [2.5, 3.5])
def test_the_outlier_split_takes_its_true_bits_and_spends_them_on_the_outliers(bits):
    x = vectors(500, 128) * torch.tensor([1, 10]).repeat(64)
    fitted = OutlierSplit.fit(x, bits)
    assert fitted.settings["outliers"] == list(range(1, 128, 2))
    assert 8 * fitted.quantize(x).packed.shape[1] == 128 * bits
    assert relative_error(fitted, x) < 0.8 * relative_error(OutlierSplit(128, bits), x)


@pytest.mark.parametrize("group_size", [8, 30, 100])
def test_groups_err_by_half_a_step_of_their_own_range(group_size):
    quantizer, x = GroupQuantizer(100, 3, group_size), vectors(50, 100)
    errors = (quantizer.dequantize(quantizer.quantize(x)) - x).abs()
    for group, error in zip(x.split(group_size, 1), errors.split(group_size, 1), strict=True):
        assert (error.amax(1) <= (group.amax(1) - group.amin(1)) / 14 + 0.02).all()


def test_numpy_arrays_of_any_kind_equal_tensors():
    quantizer, x = TurboQuantMSE(32, 4), (vectors(6, 32) * 100).round()
    expected, array = quantizer.quantize(x), x.numpy()
    frozen, backwards = (
        np.frombuffer(array.tobytes(), "f4").reshape(6, 32),
        array[::-1].copy()[::-1],
    )
    for variant in (
        array.astype(">f8"),
        array.astype("i2"),
        np.asfortranarray(array),
        frozen,
        backwards,
    ):
        assert torch.equal(quantizer.quantize(variant).packed, expected.packed)
    assert torch.equal(
        quantizer.inner_product(array, expected), quantizer.inner_product(x, expected)
    )


@pytest.mark.parametrize("name", QUANTIZERS)
def test_search_finds_the_top_of_all_inner_products(name):
    quantizer, queries = QUANTIZERS[name](24), vectors(2, 600, 24, seed=1)
    codes = quantizer.quantize(vectors(8200, 24))
    scores, indices = quantizer.search(queries, codes, k=20)
    everything = quantizer.inner_product(queries, codes)
    torch.testing.assert_close(scores, everything.topk(20).values)
    torch.testing.assert_close(scores, everything.gather(2, indices))


def test_search_allocates_nothing_that_grows_with_the_codes():
    quantizer = TurboQuantMSE(64, 4)

    def largest_allocation(count):
        codes, queries = quantizer.quantize(vectors(count, 64)), vectors(100, 64)
        with torch.profiler.profile(profile_memory=True) as trace:
            quantizer.search(queries, codes, 5)
        return max(event.self_cpu_memory_usage for event in trace.events())

    assert 0 < largest_allocation(20_000) == largest_allocation(200_000)


def test_bad_input_is_refused():
    quantizer = TurboQuantMSE(8, 4)
    codes = quantizer.quantize(vectors(3, 8))
    for call, message in [
        (lambda: quantizer.quantize(vectors(2, 9)), r"\[\.\.\., 8\], got \[2, 9\]"),
        (lambda: quantizer.quantize(torch.full((8,), torch.inf)), "NaN or infinity"),
        (lambda: quantizer.quantize(np.full(8, 1e300)), "beyond"),
        (lambda: quantizer.quantize(np.ones(8, complex)), "real"),
        (lambda: quantizer.inner_product(np.full(8, np.nan), codes), "NaN or infinity"),
        (lambda: TurboQuantMSE(8, 4, seed=1).dequantize(codes), "seed=0.*not by.*seed=1"),
        (lambda: TurboQuantProd(8, 4).search(vectors(8), codes, 1), "made by TurboQuantMSE"),
        (lambda: quantizer.search(vectors(8), codes, 4), "k must be an integer from 1 to 3"),
        (lambda: TurboQuantMSE(1, 4), "dim must be"),
        (lambda: TurboQuantMSE(8, 2.5), "bits must be"),
        (lambda: TurboQuantMSE(10**5, 4, rotation="qr"), 'use "fast"'),
        (lambda: OutlierSplit(8, 3), "must be a fraction"),
        (lambda: OutlierSplit(8, 2.5, outliers=[1, 1, 2, 3]), "4 distinct"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
