"""Compares a kernel's results with the reference's."""

import torch

from tq_kernels import attend, reference
from tq_kernels.synthetic import Problem

# Queries and weights meet the codes as 8-bit integers (CPU) or bfloat16 (GPU). Either costs well
# under 2%, where 4-bit codes themselves cost 10% and one misplaced token far more.
TOLERANCE = 0.02


def relative_errors(actual, expected):
    return (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)


def with_history(shape, starts, ends, device):
    problem = Problem(shape, ends, device)
    _, key, value, batch = problem.step([0] * len(starts), starts)
    reference.store(key, value, problem.cache, batch)
    return problem


def attention_errors(problem, starts, ends):
    query, key, value, batch = problem.step(starts, ends)
    out = attend(query, key, value, problem.cache, batch, problem.scoring)
    expected = torch.empty_like(out)
    reference.attend(query, key, value, problem.cache, batch, problem.scoring, expected)
    return relative_errors(out, expected)


def check_attention(shape, starts, ends, device):
    errors = attention_errors(with_history(shape, starts, ends, device), starts, ends)
    assert errors.max() < TOLERANCE


def assert_same_store(actual, expected, batch):
    for name in "recent", "sinks":
        torch.testing.assert_close(
            getattr(actual, name), getattr(expected, name), rtol=0, atol=0, equal_nan=True
        )
    # Summing in another order now and then flips a rounding, and feedback then changes the rest of
    # that vector's codes. Nearly all vectors must be identical, and the rest as near to the input.
    differences = []
    for table, length in zip(batch.page_table, batch.seq_lens.tolist(), strict=True):
        positions = torch.arange(length, device=table.device)
        decoded = [reference.read_pages(cache, table, positions) for cache in (actual, expected)]
        differences.append(relative_errors(*decoded).flatten())
    differences = torch.cat(differences)
    assert (differences < 1e-5).float().mean() > 0.95
    assert differences.max() < 0.5
    assert (actual.pages != expected.pages).float().mean() < 0.005
