"""Importing this module registers the model `turboquant` with lm-eval."""

import contextlib
from collections.abc import Iterator
from typing import Any

import lm_eval.models  # noqa: F401  Its own models register only while the registry is empty.
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from tq_eval.engines.base import EngineSetup, EvalEngine
from tq_eval.engines.start import engine_starter
from tq_eval.errors import UserError
from tq_eval.inputs import (
    context_limit,
    default_dtype,
    load_config,
    load_tokenizer,
    render_chat,
    start_tokens,
)

QUESTION_TOKENS = 256
"""lm-eval does not mark where a question starts, so a prompt's last tokens count as one."""


@register_model("turboquant")
class TurboQuantLM(LM):
    """Runs lm-eval's requests one at a time, each with a fresh cache.

    Likelihoods come from decode steps, so that they depend on the compressed history.
    `cache` is `"exact"`, `"fp8"` or a preset. Other `arguments` go to vLLM's `LLM`.
    """

    def __init__(
        self,
        pretrained: str,
        cache: str = "tq4",
        engine: str = "transformers",
        dtype: str | None = None,
        max_length: int | None = None,
        **arguments: Any,
    ) -> None:
        for ignored in "batch_size", "max_batch_size", "device":
            arguments.pop(ignored, None)
        limit = max_length or context_limit(load_config(pretrained), engine)
        setup = EngineSetup(pretrained, engine, dtype or default_dtype(), limit, arguments)
        self._running = contextlib.ExitStack()
        started = self._running.enter_context(engine_starter(setup)(cache))
        self._bind(started, load_tokenizer(pretrained), limit)

    @classmethod
    def on(cls, engine: EvalEngine, tokenizer: Any, max_length: int) -> "TurboQuantLM":
        """Returns a model that uses an engine that is already running."""
        model = cls.__new__(cls)
        model._bind(engine, tokenizer, max_length)
        return model

    def _bind(self, engine: EvalEngine, tokenizer: Any, max_length: int) -> None:
        super().__init__()
        self._engine, self._tokenizer, self._max_length = engine, tokenizer, max_length
        self._start_tokens = start_tokens(tokenizer)

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.name_or_path.replace("/", "__")

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return render_chat(self._tokenizer, chat_history, add_generation_prompt)

    def generate_until(self, requests: list[Any]) -> list[str]:
        return [self._generate(*request.args) for request in requests]

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return [self._loglikelihood(*request.args) for request in requests]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        texts = [request.args[0] for request in requests]
        return [sum(self._score_windows(self._encode(text, force_start=True))) for text in texts]

    def _encode(self, text: str, force_start: bool = False) -> list[int]:
        """Tokenizes the text. With `force_start`, at least one token precedes the text's first."""
        ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if force_start:
            return (self._start_tokens or [self._tokenizer.eos_token_id]) + ids
        if ids[: len(self._start_tokens)] == self._start_tokens:
            return ids
        return self._start_tokens + ids

    def _generate(self, prompt: str, options: dict[str, Any]) -> str:
        options = normalize_gen_kwargs(options)
        if options["do_sample"]:
            raise UserError("the turboquant model decodes greedily; set do_sample=False")
        ids, tokens = self._encode(prompt), options["max_gen_toks"]
        if (room := self._max_length - tokens) < 2:
            raise UserError(f"an answer of {tokens} tokens does not fit in {self._max_length}")
        if len(ids) > room:
            # As in LongBench, drop the middle, which keeps the instruction and the question.
            ids = ids[: room // 2] + ids[-(room // 2) :]
        context, question = ids[:-QUESTION_TOKENS], ids[-QUESTION_TOKENS:]
        return next(self._engine.answer(context, [question], tokens, options["until"]))

    def _loglikelihood(self, prompt: str, continuation: str) -> tuple[float, bool]:
        force_start = not prompt.strip()
        whole = self._encode(prompt + continuation, force_start)
        scored = len(whole) - len(self._encode(prompt.rstrip(), force_start))
        if not 0 < scored < self._max_length:
            raise UserError(f"cannot score a continuation of {scored} tokens")
        return self._score(whole[-self._max_length : -scored], whole[-scored:])

    def _score_windows(self, ids: list[int]) -> Iterator[float]:
        for first in range(1, len(ids), self._max_length - 1):
            yield self._score(ids[first - 1 : first], ids[first : first + self._max_length - 1])[0]

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        """Returns the continuation's log-likelihood, and whether greedy decoding produces it."""
        log_probs = self._engine.predict(context, continuation).log_probs
        total = log_probs[range(len(continuation)), continuation].sum().item()
        return total, log_probs.argmax(-1).tolist() == continuation
