"""What a task may ask of an engine, and the steps in which every engine reads a prompt."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from tq_eval.decoding import PREFILL_CHUNK
from tq_eval.errors import UserError
from tq_eval.inputs import load_model
from tq_eval.requirements import require_vllm

QUESTION_CHUNK = 32


def step_size(done: int, context: int) -> int:
    """How many tokens of a prompt the next step may take, if the first `context` are context.

    A step's tokens see each other exactly. So none holds both context and question, and the
    question's are no longer than the exact window.
    """
    return min(PREFILL_CHUNK, context - done) if done < context else QUESTION_CHUNK


class Predictions(NamedTuple):
    """`log_probs` is `[tokens, vocabulary]`. `size` is proportional to the memory that a token
    takes, and comparable between the caches of one setup."""

    log_probs: torch.Tensor
    size: float


class Engine(Protocol):
    """A model with one kind of cache. Each call starts with an empty one."""

    element_bits: int

    def predict(self, context: list[int], continuation: list[int]) -> Predictions:
        """The prediction of each token of `continuation`, each made in a decode step."""

    def answer(
        self,
        context: list[int],
        questions: Sequence[list[int]],
        max_tokens: int,
        stop: Sequence[str] = (),
    ) -> Iterator[str]:
        """Greedy answers, cut before any of `stop`. The questions do not see each other."""


@dataclass(frozen=True)
class Setup:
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


Starter = Callable[[str], contextlib.AbstractContextManager[Engine]]
"""Takes a cache's name."""


def starter(setup: Setup) -> Starter:
    """transformers loads the model once, at the first start; vLLM at each."""
    if setup.engine == "vllm":
        from tq_eval.engines.vllm import start

        return functools.partial(start, setup)
    from tq_eval.engines.hf import TransformersEngine

    loaded = functools.cache(lambda: load_model(setup.model, setup.dtype))
    return lambda cache: contextlib.nullcontext(TransformersEngine(*loaded(), cache))
