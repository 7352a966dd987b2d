"""Running an engine, and holding what it computes to transformers."""

import contextlib
import os
import random

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

ON_GPU = os.environ.get("TQ_TEST_GPU") == "1"
VOCABULARY = 256
STEPS = 6

# Log-probabilities differ from exact ones by about 0.05 (rms) through quantization. They differ by
# 0.5 or more if part of the history is wrong; see the test that ruins the pages.
QUANTIZATION = 0.12


@contextlib.contextmanager
def running_engine(model, **arguments):
    with contextlib.ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        llm = LLM(model, **arguments)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def tokens(count, seed):
    return random.Random(seed).choices(range(1, VOCABULARY), k=count)


def greedy(steps, logprobs=VOCABULARY):
    return SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, logprobs=logprobs)


def generate(llm, prompts, steps=STEPS, logprobs=VOCABULARY, **more):
    sampling = greedy(steps, logprobs)
    return llm.generate(
        [{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False, **more
    )


def distributions(request):
    steps = request.outputs[0].logprobs
    return torch.tensor([[step[token].logprob for token in range(VOCABULARY)] for step in steps])


def distance(request, reference, cache=None):
    """From what transformers predicts for the same tokens: exactly, or through `cache`."""
    parts = [request.prompt_token_ids, *([token] for token in request.outputs[0].token_ids[:-1])]
    logits = []
    with torch.no_grad():
        for part in parts:
            output = reference(torch.tensor([part]), cache=cache)
            logits.append(output.logits[0, -1])
            cache = output.cache
    error = (torch.stack(logits).log_softmax(-1) - distributions(request)).square().mean().sqrt()
    # `max` over several requests would pass over a NaN.
    return error.nan_to_num(nan=torch.inf, posinf=torch.inf)


def engine_core(llm):
    return llm.llm_engine.engine_core.engine_core


def scheduler(llm):
    return engine_core(llm).scheduler


def model_runner(llm):
    return engine_core(llm).model_executor.driver_worker.model_runner


def num_blocks(llm):
    """An extensible cache's tensors have more rows than this, with no memory behind them."""
    return scheduler(llm).kv_cache_manager.block_pool.num_gpu_blocks


def assert_no_leak(llm):
    pool = scheduler(llm).kv_cache_manager.block_pool
    assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1


def metric(llm, name):
    return next(m for m in llm.get_metrics() if m.name == f"vllm:{name}").value


def layers(llm):
    return llm.llm_engine.vllm_config.compilation_config.static_forward_context


@torch.inference_mode()
def fill_pool(llm, byte, blocks=slice(None)):
    """Fill whole blocks, whichever group uses them. 0xFF is NaN in any float type."""
    pool = layers(llm)["model.layers.0.self_attn.attn"].kv_cache
    pool.as_strided((num_blocks(llm), pool.stride(0)), (pool.stride(0), 1), 0)[blocks] = byte


@torch.inference_mode()
def ruin_pages(llm):
    """Zero the leading half of every cached page, in every compressed layer."""
    for layer in layers(llm).values():
        if getattr(layer, "kv_cache_dtype", "").startswith("tq"):
            layer.kv_cache[..., : layer.kv_cache.shape[-2] // 2, :].zero_()
