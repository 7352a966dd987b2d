"""What tasks are made from, and the unit of work that they make."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from tq_eval.engines import Engine
from tq_eval.inputs import MAX_CHARACTERS_PER_TOKEN
from tq_eval.prompts import opening, render_chat

Outcome = dict[str, Any]
"""The fields of a `Sample` that come from running it."""


@dataclass(frozen=True)
class Job:
    """Samples that share a context. `run` gives the outcomes of those at the given indices.

    `length` is the one asked for, and `max_tokens` bounds the real one.
    With `needs_exact`, the exact cache must have run the job in this process before any other.
    """

    task: str
    length: int
    max_tokens: int
    ids: list[str]
    run: Callable[[Engine, list[int]], Iterator[Outcome]]
    needs_exact: bool = False


@dataclass(frozen=True)
class Material:
    """`limit` is the model's context length, and `scratch` a folder that lasts for the run."""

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
        """The first `count` tokens of the text, or all that it has."""
        return self.encode(self.text[: count * MAX_CHARACTERS_PER_TOKEN])[:count]

    def random(self, *purpose: object) -> Random:
        """A sample depends on the seed and on its own name, never on what else is run."""
        return Random(repr((self.seed, *purpose)))

    @property
    def uses_chat(self) -> bool:
        return self.chat and bool(self.tokenizer.chat_template)

    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens before and after a user's message."""
        if not self.uses_chat:
            return opening(self.tokenizer), []
        marker = "<the message>"
        before, after = render_chat(self.tokenizer, [{"role": "user", "content": marker}]).split(
            marker
        )
        return self.encode(before), self.encode(after)
