import numpy as np
import pytest

from tq_eval.results import intervals


def coverage(estimate, draw, truth):
    random = np.random.default_rng(0)
    found = [estimate(draw(random)) for _ in range(400)]
    return np.mean([each.low <= truth <= each.high for each in found])


@pytest.mark.parametrize("share", [0.03, 0.5, 0.97])
def test_scores_cover_the_truth_even_near_the_ends(share):
    assert coverage(intervals.score, lambda random: random.random(20) < share, share) > 0.92


def test_paired_changes_cover_the_truth():
    def draw(random):
        return random.choice([-1, 0, 1], 30, p=[0.1, 0.88, 0.02])

    assert coverage(intervals.score_change, draw, -0.08) > 0.92


def test_correlated_tokens_cover_the_truth():
    def draw(random):
        return np.convolve(random.normal(size=259), np.ones(4), "valid")

    assert 0.9 < coverage(intervals.per_token, draw, 0) < 0.98


def test_skewed_values_cover_the_truth():
    assert coverage(intervals.per_token_skewed, lambda r: r.gamma(0.1, size=128), 0.1) > 0.9


def test_a_few_equal_results_prove_little():
    assert intervals.score([1] * 10) == pytest.approx((1, 0.674, 1), abs=1e-3)
    assert intervals.score_change([0] * 10) == pytest.approx((0, -0.231, 0.231), abs=1e-3)
