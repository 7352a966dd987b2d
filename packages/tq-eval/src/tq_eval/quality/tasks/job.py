"""Defines the inputs that every task is given, and the jobs that it returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from tq_eval.engines.base import EvalEngine
from tq_eval.inputs import MAX_CHARACTERS_PER_TOKEN, render_chat, start_tokens

Outcome = dict[str, Any]
"""Holds the fields of a `ScoredSample` that come from running the model."""


@dataclass(frozen=True)
class EvalJob:
    """Groups samples that share a context, so that the context is prefilled only once."""

    task: str
    length: int
    """This is the `--length` that was asked for."""
    max_tokens: int
    """No sequence of the job is longer than this, answer included."""
    ids: list[str]
    run: Callable[[EvalEngine, list[int]], Iterator[Outcome]]
    """Yields the outcomes of the samples at the given indices into `ids`."""
    needs_exact: bool = False
    """If set, the exact cache must run the job in this process before any other cache does."""


@dataclass(frozen=True)
class TaskInputs:
    """Holds what tasks build their samples from.

    `limit` is the model's context length, and `scratch` is a folder that lasts for the run. The
    other fields are the options of `tq eval` with the same names.
    """

    tokenizer: Any
    limit: int
    text: str
    scratch: Path
    seed: int = 0
    chat: bool = True
    scored: int = 128
    needles: int = 5
    distractors: int = 5
    essays: str | None = None
    data: Path | None = None

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def text_ids(self, count: int) -> list[int]:
        """Returns the first `count` tokens of the text, or all that it has."""
        return self.encode(self.text[: count * MAX_CHARACTERS_PER_TOKEN])[:count]

    def random(self, *purpose: object) -> Random:
        """Returns a generator seeded by `purpose`, so that no sample depends on another."""
        return Random(repr((self.seed, *purpose)))

    @property
    def uses_chat(self) -> bool:
        return self.chat and bool(self.tokenizer.chat_template)

    def template_tokens(self) -> tuple[list[int], list[int]]:
        """Returns the tokens that come before and after a user's message."""
        if not self.uses_chat:
            return start_tokens(self.tokenizer), []
        marker = "<the message>"
        rendered = render_chat(self.tokenizer, [{"role": "user", "content": marker}])
        before, after = rendered.split(marker)
        return self.encode(before), self.encode(after)
