"""The twin against PyTorch's own attention: the other kernels' reference is itself checked."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tq_kernels import twin
from tq_kernels.synthetic import Problem, Shape


@pytest.mark.parametrize(("start", "end"), [(0, 40), (3, 4), (35, 36), (36, 37), (700, 1300)])
def test_the_twin_reads_sinks_window_and_chunk_exactly_and_the_rest_from_codes(start, end):
    problem = Problem(Shape.uniform(64, group=3), [end])
    cache, (_, key, value, batch) = problem.cache, problem.step([0], [start])
    twin.store(key, value, cache, batch)
    query, key, value, batch = problem.step([start], [end])
    out = torch.empty_like(query)
    twin.attend(query, key, value, cache, batch, problem.scale, out)

    def as_seen(codec, x):
        x, coded = x.transpose(0, 1).clone(), slice(4, max(4, start - 31))
        x[:, coded] = codec.decode(*codec.encode(x[:, :start]))[:, coded]
        return x

    expected = scaled_dot_product_attention(
        query.transpose(0, 1),
        as_seen(cache.keys, problem.keys[0]),
        as_seen(cache.values, problem.values[0]),
        torch.arange(end) <= torch.arange(start, end)[:, None],
        enable_gqa=True,
    )
    torch.testing.assert_close(out, expected.transpose(0, 1), atol=2e-5, rtol=1e-4)
