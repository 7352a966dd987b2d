"""Implements `EvalEngine` with transformers."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tq_eval.caches import held_bytes, make_cache
from tq_eval.engines.base import Predictions, step_size
from tq_eval.engines.decoding import Decoder

StepCallback = Callable[[int], object]
"""Is called after each forward pass, with the number of tokens in it."""


class ForcedDecode(NamedTuple):
    """Holds the outcome of decoding given tokens, instead of the model's own choices."""

    logits: torch.Tensor
    """Row `i` is the prediction after the given token `i`."""
    step_seconds: list[float]
    decoder: Decoder
    """The sequence can be continued from here."""


class TransformersEngine:
    def __init__(self, model: Any, tokenizer: Any, cache: str) -> None:
        self._model, self._tokenizer, self._cache_name = model, tokenizer, cache
        self.element_bits = 8 * model.dtype.itemsize
        eos = model.generation_config.eos_token_id
        self._eos_ids = set(eos) if isinstance(eos, list) else {eos}
        self._eos_ids.add(tokenizer.eos_token_id)
        # Making the first cache now calibrates the model, or refuses it, before any task starts.
        self._unused_cache: Any = make_cache(cache, model, tokenizer)

    def predict(self, context: list[int], continuation: list[int]) -> Predictions:
        decoded = self.force_decode(context[:-1], context[-1:] + continuation[:-1])
        return Predictions(decoded.logits.log_softmax(-1), held_bytes(decoded.decoder.cache))

    def force_decode(
        self, context: list[int], tokens: list[int], on_step: StepCallback | None = None
    ) -> ForcedDecode:
        """Prefills `context` into an empty cache, then feeds each of `tokens` in a decode step."""
        decoder = self._prefill(context, on_step)
        logits, step_seconds = [], []
        for token in torch.tensor(tokens).split(1):
            step_seconds.append(decoder.feed(token))
            logits.append(decoder.logits)
            if on_step:
                on_step(1)
        return ForcedDecode(torch.stack(logits), step_seconds, decoder)

    def answer(
        self,
        context: list[int],
        questions: Sequence[list[int]],
        max_tokens: int,
        stop: Sequence[str] = (),
    ) -> Iterator[str]:
        shared = self._prefill(context)
        for index, question in enumerate(questions):
            # The last question may use up the shared cache. The others each get a copy.
            is_last = index == len(questions) - 1
            decoder = shared if is_last else Decoder(self._model, copy.deepcopy(shared.cache))
            _feed_in_steps(decoder, question, context_len=0)
            yield self._generate(decoder, max_tokens, stop)

    def _prefill(self, context: list[int], on_step: StepCallback | None = None) -> Decoder:
        cache, self._unused_cache = self._unused_cache, None
        if cache is None:
            cache = make_cache(self._cache_name, self._model, self._tokenizer)
        decoder = Decoder(self._model, cache)
        _feed_in_steps(decoder, context, len(context), on_step)
        return decoder

    def _generate(self, decoder: Decoder, max_tokens: int, stop: Sequence[str]) -> str:
        tokens, text = [], ""
        for token in decoder.generate(max_tokens):
            if token in self._eos_ids:
                break
            tokens.append(token)
            text = self._tokenizer.decode(tokens, skip_special_tokens=True)
            if stop_positions := [text.index(ending) for ending in stop if ending in text]:
                return text[: min(stop_positions)]
        return text


def _feed_in_steps(
    decoder: Decoder, ids: list[int], context_len: int, on_step: StepCallback | None = None
) -> None:
    num_computed = 0
    while num_computed < len(ids):
        chunk = ids[num_computed : num_computed + step_size(num_computed, context_len)]
        decoder.feed(torch.tensor(chunk))
        num_computed += len(chunk)
        if on_step:
            on_step(len(chunk))
