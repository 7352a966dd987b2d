from dataclasses import replace

import pytest
import torch

from tq_cache.score import prefill
from tq_cache.score.prefill import Chunks, Prefill, check_engine, reference_engine
from tq_kernels import Scoring, reference, store
from tq_kernels.synthetic import Problem, Shape


@pytest.mark.parametrize("shape", [Shape.uniform(64, 3, group=3), Shape.latent(2)])
@pytest.mark.parametrize(
    "rules", [{}, {"sliding_window": 50}, {"sliding_window": 1}, {"soft_cap": 2.0}]
)
def test_slabs_merge_to_what_the_kernels_compute(monkeypatch, shape, rules):
    monkeypatch.setattr(prefill, "SLAB_TOKENS", 64)
    old, new = (0, 3, 64, 200), (70, 1, 9, 40)
    ends = [a + b for a, b in zip(old, new, strict=True)]
    problem = Problem(shape, ends)
    _, key, value, batch = problem.step([0] * len(old), old)
    store(key, value, problem.cache, batch)
    *tensors, batch = problem.step(old, ends)
    scoring = replace(problem.scoring, sink_logits=torch.randn(tensors[0].shape[1]) + 3, **rules)
    got, wanted = (torch.empty(*tensors[0].shape[:2], value.shape[-1]) for _ in "ab")
    Prefill(reference_engine, scoring).attend(*tensors, problem.cache, Chunks(batch, old, new), got)
    reference.attend(*tensors, problem.cache, batch, scoring, wanted)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("history", [9000, 200_000])
def test_the_engine_sees_each_token_once_and_never_more_than_a_slab(history):
    seen = []

    def engine(query, key, *rest):
        seen.append(len(key))
        return reference_engine(query, key, *rest)

    problem = Problem(Shape.uniform(32, num_kv_heads=1, group=1), [history + 4], history=history)
    *tensors, cache, batch, scoring = problem.last_step()
    chunks = Chunks(batch, (history,), (4,))
    Prefill(engine, scoring).attend(*tensors, cache, chunks, torch.empty_like(tensors[0]))
    assert (sum(seen), max(seen)) == (history + 4, prefill.SLAB_TOKENS)


@pytest.mark.parametrize(
    "fault",
    [
        lambda q, k, v, ragged, rules: reference_engine(
            q, k, v, ragged._replace(causal=False), rules
        ),
        lambda q, k, v, ragged, rules: reference_engine(q, k, v, ragged, Scoring(rules.scale, 18)),
        lambda *arguments: [x.transpose(0, 1) for x in reference_engine(*arguments)],
        lambda *arguments: [x * torch.nan for x in reference_engine(*arguments)],
    ],
)
def test_a_faulty_engine_fails_the_check(fault):
    like = [torch.zeros(1, heads, 64, dtype=torch.bfloat16) for heads in (4, 2, 2)]
    check_engine(reference_engine, *like, Scoring(1.0, 4096))
    with pytest.raises(ValueError, match="differs from PyTorch's"):
        check_engine(fault, *like, Scoring(1.0, 4096))
