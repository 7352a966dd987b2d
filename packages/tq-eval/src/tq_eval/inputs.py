"""The model and the text to measure on."""

import pydoc_data.topics
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

_MAX_CHARACTERS_PER_TOKEN = 32


def load_model(name: str) -> tuple[Any, Any]:
    """On the GPU in its own dtype, or on the CPU in float32, which most processors run fastest."""
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
        return model.to(device), AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the model {name}: {error}") from error


def read_text(path: Path | None, tokens: int) -> str:
    """Enough of the file for `tokens` tokens; with no file, of Python's language reference."""
    limit = tokens * _MAX_CHARACTERS_PER_TOKEN
    if path is None:
        topics = pydoc_data.topics.topics
        return "\n".join(dict.fromkeys(topics[name] for name in ["objects", "execmodel", *topics]))[
            :limit
        ]
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limit)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it holds NUL bytes); save it as UTF-8")
    return text
