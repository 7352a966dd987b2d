"""The model and the text to measure on."""

import contextlib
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
"""Model types that need remote code in transformers, and that vLLM reads as another type."""

_SCALED_BY_VLLM = ("linear", "dynamic")
"""For other RoPE scaling, vLLM takes `max_position_embeddings` to include the factor."""


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    """Only other libraries run inside. For a damaged file they raise errors of many classes."""
    try:
        yield
    except Exception as error:
        missing = name.startswith(("/", ".", "~")) and not Path(name).is_dir()
        cause = "there is no such folder" if missing else error
        raise UserError(f"cannot load the model {name}: {cause}") from error


def default_dtype() -> str:
    """On a GPU the model's own; on the CPU float32, which most processors run fastest."""
    return "auto" if torch.cuda.is_available() else "float32"


def load_model(name: str, dtype: str | None = None) -> tuple[Any, Any]:
    """The model, on the GPU if there is one, and its tokenizer."""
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
    """The longest sequence that the engine runs this model at, RoPE scaling included."""
    text = config.get_text_config()
    if not (limit := max_positions(text)):
        raise UserError("the model's config does not give max_position_embeddings")
    is_scaled = any(rope["rope_type"] in _SCALED_BY_VLLM for rope in rope_parameters(text))
    return text.max_position_embeddings if engine == "vllm" and not is_scaled else limit


def revision(name: str) -> str:
    """Changes with the model's files: the hub's commit, or a digest of a folder's listing."""
    if not Path(name).is_dir():
        return Path(str(try_to_load_from_cache(name, "config.json"))).parent.name
    weights = sorted(p for p in Path(name).iterdir() if p.suffix in (".safetensors", ".bin"))
    listing = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in weights]
    return digest((listing, (Path(name) / "config.json").read_bytes()))


def read_text(path: Path | None, tokens: int = 1 << 24) -> str:
    """Enough of the file for `tokens` tokens; with no file, of Python's language reference."""
    limit = tokens * MAX_CHARACTERS_PER_TOKEN
    if path is None:
        topics = pydoc_data.topics.topics
        ordered = dict.fromkeys(topics[name] for name in ["objects", "execmodel", *topics])
        return "\n".join(ordered)[:limit]
    return read_utf8(path, limit)
