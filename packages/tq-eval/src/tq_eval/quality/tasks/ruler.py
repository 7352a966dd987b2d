"""RULER, through lm-eval's generators.

They take no arguments for their number of samples, their tokenizer or their data, so this module
replaces the names that they look up, for the duration of a call.
"""

import functools
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import nltk
import numpy as np

from tq_eval.errors import UserError
from tq_eval.files import parse_json, read_utf8
from tq_eval.tasks.job import Job, Material
from tq_eval.tasks.suites import Rules, data_file, definitions, load_definition, quietly, suite_jobs

MIN_LENGTH = 1024
"""With less room, some of the generators never finish."""
_UNCOUNTED_TOKENS = 64
"""The generators' lengths leave out the start of the answer, and in one task all of it."""
_SAMPLERS = "generate_samples", "sys_vartrack_w_noise_random", "sys_word_pair_random", "sys_kwext"
_QA_FILES = {"ruler_qa_squad": "squad.json", "ruler_qa_hotpot": "hotpotqa.json"}


def members(name: str) -> list[str]:
    known = list(definitions("ruler"))
    groups = {"ruler": known, "ruler_generated": [n for n in known if n not in _QA_FILES]}
    return groups.get(name, [name] if name in known else [])


def jobs(name: str, material: Material, length: int, samples: int) -> Iterator[Job]:
    if length < MIN_LENGTH:
        raise UserError(f"RULER needs a --length of at least {MIN_LENGTH}")
    # Its import downloads a sentence splitter, which only the essays need.
    with mock.patch("nltk.download"), quietly():
        from lm_eval.tasks.ruler import prepare_niah
    config = load_definition("ruler", name)
    generate = config["custom_dataset"]
    # At the model's limit, the context is shortened to leave room for the rest.
    extra = _UNCOUNTED_TOKENS + sum(map(len, material.frame()))
    size = min(length, material.limit - extra)

    def dataset(**_: Any) -> Any:
        module = sys.modules[generate.__module__]
        seed = material.random(name, length).getrandbits(32)
        random.seed(seed)
        np.random.seed(seed)
        with (
            mock.patch.multiple(module, **_replacements(module, name, material, length, samples)),
            mock.patch.object(prepare_niah, "sent_tokenize", _sentences),
        ):
            return generate(max_seq_lengths=[size])

    config["custom_dataset"] = dataset
    rules = Rules(str(size), material.uses_chat, max_tokens=size + extra)
    return suite_jobs(config, rules, material, length, samples)


def _replacements(
    module: Any, name: str, material: Material, length: int, samples: int
) -> dict[str, Any]:
    def limited(sampler: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return sampler(
            *args, **kwargs | {"num_samples": min(samples, kwargs.get("num_samples", 500))}
        )

    found = {
        key: functools.partial(limited, getattr(module, key))
        for key in _SAMPLERS
        if hasattr(module, key)
    }
    replacements: dict[str, Any] = {"get_tokenizer": lambda *_: material.tokenizer, **found}
    if hasattr(module, "RNG"):
        replacements["RNG"] = material.random(name)
    if hasattr(module, "get_haystack"):
        replacements["get_haystack"] = functools.partial(
            _haystack, module.get_haystack, material, length
        )
    if material.data and name in _QA_FILES:
        path = data_file(material.data, _QA_FILES[name])
        reader = "read_squad" if name == "ruler_qa_squad" else "read_hotpotqa"
        replacements[reader] = functools.partial(_questions, module, getattr(module, reader), path)
    return replacements


def _haystack(
    official: Callable[[str], Any], material: Material, length: int, type_haystack: str
) -> Any:
    if type_haystack != "essay":
        return official(type_haystack)
    if material.essays is None and not material.data:
        sys.modules[official.__module__].download_nltk_resources()
        return official(type_haystack)
    text = material.essays
    if text is None and material.data:
        path = data_file(material.data, "PaulGrahamEssays.json")
        contents = parse_json(read_utf8(path), path)
        if not isinstance(contents, dict) or not isinstance(contents.get("text"), str):
            raise UserError(f'{path} must be an object with the essays under "text"')
        text = contents["text"]
    if len(words := (text or "").split()) < length:
        raise UserError(f"the essays have only {len(words)} words; give {length} or more")
    return words


def _questions(module: Any, reader: Any, path: Path) -> Any:
    contents = parse_json(read_utf8(path), path)
    try:
        with mock.patch.object(module, "download_json", return_value=contents):
            return reader.__wrapped__()
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not in its data set's format ({error!r})") from error


def _sentences(text: str) -> list[str]:
    """Without NLTK's English parameters, the same splitter with none."""
    try:
        return nltk.sent_tokenize(text)
    except LookupError:
        return nltk.PunktSentenceTokenizer().tokenize(text)
