"""Traffic for an engine with vLLM's CUDA defaults, on a GPU or in the CUDA path harness.

Each `check_` function holds every request's log-probabilities to transformers'.
"""

import contextlib
from collections import Counter
from unittest import mock

import torch
from driving import (
    QUANTIZATION,
    assert_no_leak,
    distance,
    engine_core,
    fill_pool,
    generate,
    greedy,
    model_runner,
    running_engine,
    scheduler,
    tokens,
)
from vllm.config import CUDAGraphMode

from cuda_path.pages import zero_running_pages


def default_engine(model, **arguments):
    """Sets only the cache dtype, and what a model with no tokenizer needs to report all logits."""
    return running_engine(
        model, kv_cache_dtype="tq4", skip_tokenizer_init=True, max_logprobs=-1, **arguments
    )


def assert_cuda_defaults(llm):
    config = llm.llm_engine.vllm_config
    assert config.parallel_config.worker_cls == "tq_vllm.worker.GpuWorker"
    assert config.model_config.dtype == torch.bfloat16
    assert config.cache_config.kv_cache_memory_bytes is None
    assert config.cache_config.enable_prefix_caching
    assert config.scheduler_config.async_scheduling
    assert config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
    assert model_runner(llm).extensible_kv_cache is not None


@contextlib.contextmanager
def counting_replays(llm):
    """Counts replays of the target model's `full` graphs, and of all `other` graphs.

    Without a draft model, the others are the piecewise graphs.
    """
    counts, usual = Counter(), torch.cuda.CUDAGraph.replay
    full_graphs = set(model_runner(llm).cudagraph_manager.graphs.values())

    def replay(graph):
        counts["full" if graph in full_graphs else "other"] += 1
        usual(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", replay):
        yield counts


@contextlib.contextmanager
def poisoned_cache(llm):
    """Within this, a kernel that reads a token before it is written computes NaN.

    vLLM zeroes a block when it hands it out for pages, so such blocks are poisoned again. One token
    that is read as zeros would move the log-probabilities less than quantization does.
    """
    assert llm.reset_prefix_cache()
    fill_pool(llm, 0xFF)
    with contextlib.ExitStack() as stack:
        if zeroer := model_runner(llm).kv_block_zeroer:
            usual = zeroer.zero_block_ids

            def zero_then_poison(blocks):
                usual(blocks)
                fill_pool(llm, 0xFF, blocks)

            stack.enter_context(mock.patch.object(zeroer, "zero_block_ids", zero_then_poison))
        yield


def assert_close(requests, reference):
    distances = [distance(request, reference).item() for request in requests]
    assert max(distances) < QUANTIZATION, distances


def check_chunked_prompt_and_prefix_hit(llm, reference):
    """The prompt's second chunk reads the first from pages."""
    step_tokens = scheduler(llm).max_num_scheduled_tokens
    prompt = tokens(step_tokens + 140, seed=0)
    with counting_replays(llm) as replays:
        (first,) = generate(llm, [prompt], steps=3)
    assert replays["full"] >= 2
    (second,) = generate(llm, [prompt + tokens(5, seed=1)], steps=2)
    assert first.num_cached_tokens == 0
    assert second.num_cached_tokens >= step_tokens
    assert_close([first, second], reference)
    assert_no_leak(llm)


def check_mixed_batches(llm, reference):
    """Prompts arrive while others decode, and graphs are replayed with other requests and padding.

    One request's decode tokens cross from its first page into its second.
    """
    engine, finished = llm.llm_engine, []
    arrivals = [[(62, 7)], [(3, 6)], [(20, 2), (135, 4)], [], [(2, 2)]]
    with counting_replays(llm) as replays:
        for arriving in arrivals:
            for length, steps in arriving:
                prompt = {"prompt_token_ids": tokens(length, seed=length)}
                engine.add_request(f"mixed-{length}", prompt, greedy(steps))
            finished += [request for request in engine.step() if request.finished]
        finished += finish_requests(llm)
    assert replays["full"] > 0
    assert replays["other"] > 0
    assert len(finished) == sum(map(len, arrivals))
    assert_close(finished, reference)
    assert_no_leak(llm)


def finish_requests(llm):
    finished = []
    while llm.llm_engine.has_unfinished_requests():
        finished += [request for request in llm.llm_engine.step() if request.finished]
    return finished


def check_hit_on_block_completed_in_same_step(llm, reference, tokens_left):
    """A decode token fills a block, and requests that hit that block arrive in the same step.

    The scheduler may make them wait, but they must keep their hit and read the finished block.
    `tokens_left` has each new request's number of prompt tokens after the hit.
    """
    engine, core = llm.llm_engine, engine_core(llm)
    block_size = engine.vllm_config.cache_config.block_size
    prompt = tokens(block_size - 1, seed=1000 + sum(tokens_left))
    # The scheduler can offer the block only if it knows the token, so each step is awaited here.
    with mock.patch.object(core, "step_fn", core.step):
        engine.add_request("decoding", {"prompt_token_ids": prompt}, greedy(3))
        (decoding,) = engine.step()
        assert [r.num_computed_tokens for r in scheduler(llm).running] == [block_size - 1]
        block = [*prompt, *decoding.outputs[0].token_ids]
        for count in tokens_left:
            longer = {"prompt_token_ids": block + tokens(count, seed=count)}
            engine.add_request(f"hit-{count}", longer, greedy(2))
        assert decoding.request_id in [request.request_id for request in engine.step()]
        finished = finish_requests(llm)
    hits = sorted(request.num_cached_tokens for request in finished)
    assert hits == [0] + [block_size] * len(tokens_left)
    assert_close(finished, reference)
    assert_no_leak(llm)


def check_that_replays_read_the_pages(llm, reference):
    """The negative control: with pages ruined after the prefill, decoding must go wrong."""
    engine, core = llm.llm_engine, engine_core(llm)
    with mock.patch.object(core, "step_fn", core.step):
        engine.add_request("ruined", {"prompt_token_ids": tokens(160, seed=7)}, greedy(4))
        while not (outputs := engine.step()):
            pass
        assert_close(outputs, reference)
        zero_running_pages(llm)
        with counting_replays(llm) as replays:
            (request,) = finish_requests(llm)
    assert replays["full"] > 0
    assert distance(request, reference) > 2 * QUANTIZATION
    assert llm.reset_prefix_cache()
