"""Loads the model, the tokenizer and the text that a command measures, and formats prompts."""

import contextlib
import datetime
import pydoc_data.topics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from tq_cache.capture.rope import max_positions, rope_parameters
from tq_eval.errors import UserError
from tq_eval.files import digest, read_utf8

MAX_CHARACTERS_PER_TOKEN = 32

_SERVED_AS = {"kimi_k2": "deepseek_v3"}
"""These model types need remote code in transformers, so vLLM reads them as another type."""

_SCALED_BY_VLLM = ("linear", "dynamic")
"""vLLM multiplies `max_position_embeddings` by the scaling factor for these RoPE types only."""


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    """Turns any error into a `UserError`, since a damaged file raises errors of many classes.

    Wrap only calls to other libraries in this, so that it hides no bug of this package.
    """
    try:
        yield
    except Exception as error:
        missing = name.startswith(("/", ".", "~")) and not Path(name).is_dir()
        cause = "there is no such folder" if missing else error
        raise UserError(f"cannot load the model {name}: {cause}") from error


def default_dtype() -> str:
    """Returns the model's own dtype on a GPU, and float32, which CPUs run fastest, otherwise."""
    return "auto" if torch.cuda.is_available() else "float32"


def load_model(name: str, dtype: str | None = None) -> tuple[Any, Any]:
    """Returns the model, on the GPU if there is one, and its tokenizer."""
    with _loading(name):
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype or default_dtype(), trust_remote_code=False
        )
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), load_tokenizer(name)


def load_tokenizer(name: str) -> Any:
    with _loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not tokenizer.encode("text", add_special_tokens=False):
            raise UserError("it has no tokenizer")
    return tokenizer


def load_config(name: str) -> Any:
    with _loading(name):
        settings, _ = PreTrainedConfig.get_config_dict(name)
        if model_type := _SERVED_AS.get(settings.get("model_type")):
            config_class = type(AutoConfig.for_model(model_type))
            return config_class.from_dict(settings | {"model_type": model_type}, name_or_path=name)
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def context_limit(config: Any, engine: str = "transformers") -> int:
    """Returns the longest sequence that the engine accepts, with RoPE scaling counted."""
    text = config.get_text_config()
    if not (limit := max_positions(text)):
        raise UserError("the model's config does not give max_position_embeddings")
    is_scaled = any(rope["rope_type"] in _SCALED_BY_VLLM for rope in rope_parameters(text))
    return text.max_position_embeddings if engine == "vllm" and not is_scaled else limit


def revision(name: str) -> str:
    """Returns the model's commit on the hub or, for a folder, a hash that follows its files."""
    if not Path(name).is_dir():
        return Path(str(try_to_load_from_cache(name, "config.json"))).parent.name
    weights = sorted(p for p in Path(name).iterdir() if p.suffix in (".safetensors", ".bin"))
    listing = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in weights]
    return digest((listing, (Path(name) / "config.json").read_bytes()))


def read_text(path: Path | None, tokens: int = 1 << 24) -> str:
    """Returns enough text for `tokens` tokens, from the file or Python's language reference."""
    limit = tokens * MAX_CHARACTERS_PER_TOKEN
    if path is None:
        topics = pydoc_data.topics.topics
        ordered = dict.fromkeys(topics[name] for name in ["objects", "execmodel", *topics])
        return "\n".join(ordered)[:limit]
    return read_utf8(path, limit)


def start_tokens(tokenizer: Any) -> list[int]:
    """Returns the special tokens, such as BOS, that the tokenizer puts before a plain text."""
    bare = tokenizer.encode("text", add_special_tokens=False)
    full = tokenizer.encode("text", add_special_tokens=True)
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
