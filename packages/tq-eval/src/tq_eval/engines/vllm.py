"""Implements `EvalEngine` with vLLM's offline `LLM`."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tq_eval.cache_names import vllm_dtype
from tq_eval.engines.base import PREFILL_CHUNK, EngineSetup, Predictions
from tq_eval.errors import UserError, starting_vllm


@contextlib.contextmanager
def start_vllm(setup: EngineSetup, cache: str) -> Iterator["VllmEngine"]:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    defaults = {"max_model_len": setup.max_tokens, "max_num_batched_tokens": PREFILL_CHUNK}
    required = {
        "dtype": setup.dtype,
        "kv_cache_dtype": vllm_dtype(cache),
        "scheduler_cls": "tq_eval.engines.scheduler.SteppingScheduler",
        "async_scheduling": False,
        "enable_chunked_prefill": True,
        "enable_trace_replay": True,
        "max_logprobs": -1,
        "max_num_seqs": 1,
    }
    if fixed := sorted(setup.arguments.keys() & required.keys()):
        raise UserError(f"tq eval sets {fixed[0]} itself; remove it from the engine arguments")
    with contextlib.ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        with starting_vllm():
            llm = LLM(setup.model, **defaults | setup.arguments | required)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield VllmEngine(llm)


class VllmEngine:
    def __init__(self, llm: Any) -> None:
        self._llm, config = llm, llm.llm_engine.vllm_config
        self.element_bits = 8 * config.model_config.dtype.itemsize
        self._vocab_size = config.model_config.get_vocab_size()
        self._capacity_tokens = config.cache_config.kv_cache_size_tokens

    def predict(self, context: list[int], continuation: list[int]) -> Predictions:
        self._llm.reset_prefix_cache()
        logprobs = self._generate(
            context[:-1],
            context[-1:],
            max_tokens=len(continuation),
            trace_decode_token_ids=continuation,
            ignore_eos=True,
            logprobs=-1,
            flat_logprobs=True,
            detokenize=False,
        ).logprobs
        steps = len(continuation)
        token_ids = torch.tensor(logprobs.token_ids[:]).view(steps, -1)
        values = torch.tensor(logprobs.logprobs[:]).view(steps, -1)
        log_probs = torch.full((steps, self._vocab_size), -torch.inf).scatter_(1, token_ids, values)
        # Every cache is given the same memory, so a token's size is inverse to the capacity.
        return Predictions(log_probs, cache_size=1 / self._capacity_tokens)

    def answer(
        self,
        context: list[int],
        questions: Sequence[list[int]],
        max_tokens: int,
        stop: Sequence[str] = (),
    ) -> Iterator[str]:
        self._llm.reset_prefix_cache()
        for question in questions:
            yield self._generate(context, question, max_tokens=max_tokens, stop=list(stop)).text

    def _generate(self, context: list[int], question: list[int], **options: Any) -> Any:
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, extra_args={"context": len(context)}, **options)
        prompt = {"prompt_token_ids": context + question}
        return self._llm.generate(prompt, sampling, use_tqdm=False)[0].outputs[0]
