"""What a tokenizer puts around a text."""

import datetime
from typing import Any


def opening(tokenizer: Any) -> list[int]:
    """The special tokens that start a plain text."""
    bare, full = (tokenizer.encode("text", add_special_tokens=added) for added in (False, True))
    return full[: full.index(bare[0])]


def render_chat(
    tokenizer: Any, messages: list[dict[str, str]], add_generation_prompt: bool = True
) -> str:
    # Some templates print today's date, which would change the prompts between two days of a run.
    return tokenizer.apply_chat_template(
        messages,
        tokenize=False,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=not add_generation_prompt,
        enable_thinking=False,
        strftime_now=datetime.date(2025, 1, 1).strftime,
    )
