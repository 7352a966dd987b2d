import random

import pytest
import torch
from driving import (
    QUANTIZATION,
    VOCABULARY,
    assert_no_leak,
    distributions,
    fill_pool,
    metric,
    tokens,
)
from vllm import SamplingParams

REQUESTS = 200


@pytest.mark.usefixtures("steps_in_flight")
def test_mixed_load_with_shared_prefixes_aborts_and_preemption(engine, tiny, reference):
    rng = random.Random(0)
    prefixes = [[], [], tokens(70, -1), tokens(200, -2), tokens(330, -3)]
    limits = {"kv_cache_memory_bytes": 700_000, "max_num_batched_tokens": 512, "max_model_len": 640}
    finished, live, sent, aborted, steps = [], set(), 0, 0, 0
    with engine(tiny, **limits) as llm:
        fill_pool(llm, 0xFF)
        core = llm.llm_engine
        assert core.vllm_config.max_concurrent_batches > 1
        while sent < REQUESTS or live:
            while sent < REQUESTS and len(live) < 12:
                prompt = rng.choice(prefixes) + tokens(int(300 ** rng.random()), seed=sent + 10)
                sampling = SamplingParams(
                    temperature=0,
                    max_tokens=rng.choice([1, 2, 3, 9]),
                    ignore_eos=True,
                    logprobs=VOCABULARY,
                )
                core.add_request(str(sent), {"prompt_token_ids": prompt}, sampling)
                live.add(str(sent))
                sent += 1
            done = [output for output in core.step() if output.finished]
            finished += done
            live -= {output.request_id for output in done}
            if live and rng.random() < 0.15:
                live.remove(victim := rng.choice(sorted(live)))
                core.abort_request([victim])
                aborted += 1
            if (steps := steps + 1) % 30 == 0:
                llm.reset_prefix_cache(reset_running_requests=True)
        core.step()
        assert_no_leak(llm)
        preemptions = metric(llm, "num_preemptions")
    hits = sum(request.num_cached_tokens > 0 for request in finished)
    assert len(finished) + aborted == REQUESTS
    assert min(aborted, preemptions, hits) >= 10
    errors = []
    for request in finished:
        answer = request.outputs[0].token_ids
        with torch.no_grad():
            logits = reference(torch.tensor([[*request.prompt_token_ids, *answer[:-1]]])).logits
        alone = logits[0, -len(answer) :].log_softmax(-1)
        errors.append((alone - distributions(request)).square().mean().sqrt())
    print(f"{aborted=} {preemptions=} {hits=} {steps=} largest error {max(errors):.3f}")
    assert torch.stack(errors).max() < QUANTIZATION
