"""Defines the interface that tasks use, and the steps in which every engine reads a prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from tq_eval.errors import UserError, require_vllm

PREFILL_CHUNK = 512
QUESTION_CHUNK = 32


def step_size(num_computed: int, context_len: int) -> int:
    """Returns the most tokens that a prompt's next step may take.

    The prompt is `context_len` tokens of context and then a question. Tokens of one step attend
    to each other uncompressed, so no step holds both context and question, and the question's
    steps are no longer than the exact window.
    """
    if num_computed < context_len:
        return min(PREFILL_CHUNK, context_len - num_computed)
    return QUESTION_CHUNK


class Predictions(NamedTuple):
    log_probs: torch.Tensor
    """The shape is `[tokens, vocab_size]`."""
    cache_size: float
    """This is proportional to the cache's memory. Compare it only between caches of one setup."""


class EvalEngine(Protocol):
    """Runs a model with one kind of KV cache. Each call starts with an empty cache."""

    element_bits: int
    """An uncompressed element takes this many bits."""

    def predict(self, context: list[int], continuation: list[int]) -> Predictions:
        """Predicts each token of `continuation` in a decode step, given the true earlier ones."""

    def answer(
        self,
        context: list[int],
        questions: Sequence[list[int]],
        max_tokens: int,
        stop: Sequence[str] = (),
    ) -> Iterator[str]:
        """Yields a greedy answer to each question, cut before the first `stop` string.

        The questions share the context, and do not see each other.
        """


@dataclass(frozen=True)
class EngineSetup:
    """`max_tokens` is the longest sequence to come. `arguments` go to vLLM's `LLM`."""

    model: str
    engine: str
    dtype: str
    max_tokens: int
    arguments: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.engine not in ("transformers", "vllm"):
            raise UserError(f"the engine must be transformers or vllm, not {self.engine!r}")
        if self.engine == "vllm":
            require_vllm()
        elif self.arguments:
            raise UserError("engine arguments are for the vllm engine only")
