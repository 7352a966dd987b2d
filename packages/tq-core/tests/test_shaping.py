from dataclasses import replace

import pytest
import torch

from tq_core import Segment, Statistics, TurboQuantMSE, fit_codec

DIM = 64
WHOLE = [Segment(DIM, 4)]


@pytest.fixture
def data():
    """Keys and queries of two heads, each with its own uneven spectrum."""
    torch.manual_seed(0)
    mixing = torch.randn(2, 2, DIM, DIM) * torch.logspace(0, -1.5, DIM)[:, None]
    return torch.randn(2, 2, 2000, DIM) @ mixing


def fit(keys, queries, segments=WHOLE):
    return fit_codec(Statistics.measure(keys, queries.mT @ queries), segments)


def score_error(codec, keys, queries):
    return (queries @ (codec.decode(*codec.encode(keys)) - keys).mT).square().mean()


def test_balancing_and_feedback_each_lower_the_error_in_scores(data):
    keys, queries = data
    plain = TurboQuantMSE(DIM, 4, unbiased=True)
    oblivious = (queries @ (plain.dequantize(plain.quantize(keys)) - keys).mT).square().mean()
    codec = fit(keys, queries)
    unshaped = score_error(replace(codec, feedback=0 * codec.feedback), keys, queries)
    assert unshaped < 0.7 * oblivious
    assert score_error(codec, keys, queries) < 0.5 * unshaped


def test_a_huge_mean_and_outlier_channels_cost_nothing(data):
    keys, queries = data
    gain = torch.ones(DIM).index_fill(0, torch.tensor([3, 4, 35, 36]), 32)
    wild = keys * gain + 75, queries / gain
    assert score_error(fit(*wild), *wild) < 1.05 * score_error(fit(*data), *data)


def test_the_first_segment_takes_the_directions_that_matter(data):
    wise, foolish = [Segment(32, 4), Segment(32, 2)], [Segment(32, 2), Segment(32, 4)]
    assert score_error(fit(*data, wise), *data) < 0.3 * score_error(fit(*data, foolish), *data)


@pytest.mark.parametrize("magnitude", [0, 1e-8, 1.25e5, 1e6])
def test_scales_span_the_range_of_real_activations(magnitude):
    identity = torch.eye(DIM)[None]
    codec = fit_codec(Statistics(torch.zeros(1, DIM), identity, identity), WHOLE)
    x = torch.randn(1, 50, DIM, generator=torch.Generator().manual_seed(0)) * magnitude
    assert (codec.decode(*codec.encode(x)) - x).norm() <= 0.11 * x.norm()


def test_a_dead_head_still_round_trips(data):
    keys, queries = data
    codec = fit(0 * keys, 0 * queries)
    assert (codec.decode(*codec.encode(keys)) - keys).norm() < 0.11 * keys.norm()


def test_bad_statistics_are_refused(data):
    keys, queries = data
    with pytest.raises(ValueError, match="NaN"):
        fit(keys * torch.nan, queries)
    with pytest.raises(ValueError, match="32 wide"):
        fit(keys, queries, [Segment(32, 4)])


def test_pooled_statistics_equal_those_of_the_whole_sample(data):
    keys, queries = data
    keys[:, :1000] += 3
    metric = queries.mT @ queries
    pooled = Statistics.pool([Statistics.measure(half, metric) for half in keys.chunk(2, 1)])
    torch.testing.assert_close(vars(pooled), vars(Statistics.measure(keys, metric)))
