"""Checks the reference, on which the other tests rely, against PyTorch's own attention."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tq_kernels import Scoring, reference
from tq_kernels.synthetic import Problem, Shape


@pytest.mark.parametrize(("start", "end"), [(0, 40), (3, 4), (35, 36), (36, 37), (700, 1300)])
def test_the_reference_reads_sinks_window_and_chunk_exactly_and_the_rest_from_codes(start, end):
    problem = Problem(Shape.uniform(64, group=3), [end])
    cache, (_, key, value, batch) = problem.cache, problem.step([0], [start])
    reference.store(key, value, cache, batch)
    query, key, value, batch = problem.step([start], [end])
    out = torch.empty_like(query)
    reference.attend(query, key, value, cache, batch, problem.scoring, out)

    def as_seen(codec, x, holds_values):
        x, coded = x.transpose(0, 1).clone(), slice(4, max(4, start - 31))
        x[:, coded] = codec.decode(*reference.encode(codec, x[:, :start], 0, holds_values))[
            :, coded
        ]
        return x

    expected = scaled_dot_product_attention(
        query.transpose(0, 1),
        as_seen(cache.keys, problem.keys[0], holds_values=False),
        as_seen(cache.values, problem.values[0], holds_values=True),
        torch.arange(end) <= torch.arange(start, end)[:, None],
        enable_gqa=True,
    )
    torch.testing.assert_close(out, expected.transpose(0, 1), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("shape", [Shape.uniform(32, window=200), Shape.latent(8, window=200)])
def test_sliding_window_soft_cap_and_sinks_follow_their_definitions(shape):
    problem, logits = Problem(shape, [90]), torch.linspace(-1, 4, 8)
    _, key, value, batch = problem.step([0], [60])
    reference.store(key, value, problem.cache, batch)
    query, key, value, batch = problem.step([60], [90])
    out = query.new_empty(30, 8, value.shape[-1])
    reference.attend(query, key, value, problem.cache, batch, Scoring(0.1, 25, 2.0, logits), out)

    keys, values = (x[0].repeat_interleave(shape.group, 1) for x in (problem.keys, problem.values))
    age = torch.arange(60, 90)[:, None, None] - torch.arange(90)
    scores = 2 * (0.1 * torch.einsum("qhd,thd->qht", query, keys) / 2).tanh()
    weights = scores.exp() * ((age >= 0) & (age < 25))
    weights /= weights.sum(-1, keepdim=True) + logits.exp()[:, None]
    torch.testing.assert_close(out, torch.einsum("qht,thd->qhd", weights, values))
