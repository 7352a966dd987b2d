"""Importing this module registers the model `turboquant` with lm-eval."""

import contextlib
from collections.abc import Iterator
from typing import Any

import lm_eval.models  # noqa: F401  Its own models register only while the registry is empty.
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from tq_eval.engines import Engine, Setup, starter
from tq_eval.errors import UserError
from tq_eval.inputs import context_limit, default_dtype, load_config, load_tokenizer
from tq_eval.prompts import opening, render_chat

QUESTION_TOKENS = 256
"""lm-eval does not say where a question starts, so this much of a prompt's end counts as one."""


@register_model("turboquant")
class TurboQuantLM(LM):
    """Each request is a batch of its own, with a fresh cache. Likelihoods come from decode steps.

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
        setup = Setup(pretrained, engine, dtype or default_dtype(), limit, arguments)
        self._running = contextlib.ExitStack()
        started = self._running.enter_context(starter(setup)(cache))
        self._bind(started, load_tokenizer(pretrained), limit)

    @classmethod
    def on(cls, engine: Engine, tokenizer: Any, max_length: int) -> "TurboQuantLM":
        """The model on an engine that is already running."""
        model = cls.__new__(cls)
        model._bind(engine, tokenizer, max_length)
        return model

    def _bind(self, engine: Engine, tokenizer: Any, max_length: int) -> None:
        super().__init__()
        self._engine, self._tokenizer, self._max_length = engine, tokenizer, max_length
        self._opening = opening(tokenizer)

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
        return [self._continue(*request.args) for request in requests]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return [sum(self._windows(self._encode(request.args[0], True))) for request in requests]

    def _encode(self, text: str, primed: bool = False) -> list[int]:
        """With `primed`, there is a token before the text's first, to predict that one from."""
        ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if primed:
            return (self._opening or [self._tokenizer.eos_token_id]) + ids
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    def _generate(self, prompt: str, options: dict[str, Any]) -> str:
        options = normalize_gen_kwargs(options)
        if options["do_sample"]:
            raise UserError("the turboquant model decodes greedily; set do_sample=False")
        ids, tokens = self._encode(prompt), options["max_gen_toks"]
        if (room := self._max_length - tokens) < 2:
            raise UserError(f"an answer of {tokens} tokens does not fit in {self._max_length}")
        if len(ids) > room:
            # LongBench's rule, which keeps the instruction and the question.
            ids = ids[: room // 2] + ids[-(room // 2) :]
        context, question = ids[:-QUESTION_TOKENS], ids[-QUESTION_TOKENS:]
        return next(self._engine.answer(context, [question], tokens, options["until"]))

    def _continue(self, prompt: str, continuation: str) -> tuple[float, bool]:
        primed = not prompt.strip()
        whole, start = (
            self._encode(text, primed) for text in (prompt + continuation, prompt.rstrip())
        )
        scored = len(whole) - len(start)
        if not 0 < scored < self._max_length:
            raise UserError(f"cannot score a continuation of {scored} tokens")
        return self._score(whole[-self._max_length : -scored], whole[-scored:])

    def _windows(self, ids: list[int]) -> Iterator[float]:
        for first in range(1, len(ids), self._max_length - 1):
            yield self._score(ids[first - 1 : first], ids[first : first + self._max_length - 1])[0]

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        log_probs = self._engine.predict(context, continuation).log_probs
        total = log_probs[range(len(continuation)), continuation].sum().item()
        return total, log_probs.argmax(-1).tolist() == continuation
