"""transformers as an engine."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tq_eval.caches import held_bytes, make_cache
from tq_eval.decoding import Decoder
from tq_eval.engines.base import Predictions, step_size


class TransformersEngine:
    def __init__(self, model: Any, tokenizer: Any, cache: str) -> None:
        self._model, self._tokenizer, self._cache = model, tokenizer, cache
        self.element_bits = 8 * model.dtype.itemsize
        ends = model.generation_config.eos_token_id
        self._ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        make_cache(cache, model, tokenizer)  # Calibrates, or refuses the model.

    def predict(self, context: list[int], continuation: list[int]) -> Predictions:
        decoder, logits = self._prefill(context[:-1]), []
        for token in torch.tensor([context[-1], *continuation[:-1]]).split(1):
            decoder.feed(token)
            logits.append(decoder.logits)
        return Predictions(torch.stack(logits).log_softmax(-1), held_bytes(decoder.cache))

    def answer(
        self,
        context: list[int],
        questions: Sequence[list[int]],
        max_tokens: int,
        stop: Sequence[str] = (),
    ) -> Iterator[str]:
        shared = self._prefill(context)
        for left, question in zip(reversed(range(len(questions))), questions, strict=True):
            decoder = Decoder(self._model, copy.deepcopy(shared.cache)) if left else shared
            _feed(decoder, question, context=0)
            yield self._generate(decoder, max_tokens, stop)

    def _prefill(self, context: list[int]) -> Decoder:
        decoder = Decoder(self._model, make_cache(self._cache, self._model, self._tokenizer))
        _feed(decoder, context, len(context))
        return decoder

    def _generate(self, decoder: Decoder, max_tokens: int, stop: Sequence[str]) -> str:
        tokens, text = [], ""
        for token in decoder.generate(max_tokens):
            if token in self._ends:
                break
            tokens.append(token)
            text = self._tokenizer.decode(tokens, skip_special_tokens=True)
            if cuts := [text.index(ending) for ending in stop if ending in text]:
                return text[: min(cuts)]
        return text


def _feed(decoder: Decoder, ids: list[int], context: int) -> None:
    done = 0
    while done < len(ids):
        size = step_size(done, context)
        decoder.feed(torch.tensor(ids[done : done + size]))
        done += size
