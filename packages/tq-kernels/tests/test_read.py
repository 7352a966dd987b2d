"""Tests `read` against the codecs' own round trip of the original vectors."""

import pytest
import torch

from tq_core import Segment
from tq_kernels import PageLayout, read, reference
from tq_kernels.synthetic import Problem, Shape

SHAPES = {
    "head-64": Shape.uniform(64),
    "3-bit-head-80": Shape.uniform(80, 3, dtype=torch.bfloat16),
    "mixed": Shape(PageLayout((Segment(32, 4), Segment(160, 2)), (Segment(128, 1),))),
    "no-sinks": Shape.uniform(32, num_sinks=0, window=1, dtype=torch.float16),
    "wide-window": Shape.uniform(32, num_sinks=70, window=50),
    "latent": Shape.latent(16, dtype=torch.bfloat16),
}
STARTS = [3, 150]


def stored(shape, device):
    problem = Problem(shape, [start + 5 for start in STARTS], device)
    _, key, value, batch = problem.step([0, 0], STARTS)
    reference.store(key, value, problem.cache, batch)
    return problem, problem.step(STARTS, problem.lengths)[3]


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize(("sequence", "low", "high"), [(0, 0, 3), (1, 0, 150), (1, 61, 131)])
def test_each_position_comes_from_where_attention_reads_it(kernels, shape, sequence, low, high):
    problem, batch = stored(shape, kernels)
    cache, start = problem.cache, STARTS[sequence]
    positions = torch.arange(low, high, device=kernels)
    coded = (positions >= shape.num_sinks) & (positions <= start - shape.window)
    found = read(cache, batch, sequence, low, high)
    sides = (cache.keys, problem.keys[sequence]), (cache.values, problem.values[sequence])
    for actual, (codec, original) in zip(found, sides, strict=True):
        assert torch.equal(actual[~coded], original[low:high][~coded])
        if coded.any() and not (cache.latent and codec is cache.values):
            holds_values = cache.latent or codec is cache.values
            vectors = original[:start].transpose(0, 1)
            decoded = codec.decode(*reference.encode(codec, vectors, 0, holds_values))
            expected = decoded.transpose(0, 1)[low:high][coded]
            errors = (actual[coded] - expected).norm(dim=-1) / expected.norm(dim=-1)
            assert errors.max() < 0.005  # Rounding to bfloat16 costs up to 0.004.
    assert (found[0].data_ptr() == found[1].data_ptr()) == cache.latent


def test_an_empty_range_is_empty(kernels):
    problem, batch = stored(SHAPES["mixed"], kernels)
    assert [x.shape for x in read(problem.cache, batch, 1, 7, 7)] == [(0, 2, 192), (0, 2, 128)]


@pytest.mark.parametrize("where", [(2, 0, 1), (-1, 0, 1), (0, -1, 1), (0, 2, 1), (0, 0, 193)])
def test_a_range_outside_the_tables_is_refused(where):
    problem, batch = stored(SHAPES["no-sinks"], "cpu")
    with pytest.raises(ValueError, match=r"sequence must be|not within"):
        read(problem.cache, batch, *where)
