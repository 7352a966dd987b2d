"""Makes RULER's jobs with lm-eval's generators.

The generators have no parameters for the number of samples, the tokenizer or the data, so this
module replaces the globals that they look up, for the duration of a call.
"""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import nltk
import numpy as np

from tq_eval.errors import UserError
from tq_eval.files import parse_json, read_utf8
from tq_eval.quality.tasks.job import EvalJob, TaskInputs
from tq_eval.quality.tasks.suites import (
    SuiteRules,
    data_file,
    definitions,
    load_definition,
    quietly,
    suite_jobs,
)

MIN_LENGTH = 1024
"""With less room, some of the generators never finish."""
_UNCOUNTED_TOKENS = 64
"""The generators' lengths leave out the start of the answer, and in one task all of it."""
_SAMPLERS = "generate_samples", "sys_vartrack_w_noise_random", "sys_word_pair_random", "sys_kwext"
_QA_FILES = {"ruler_qa_squad": "squad.json", "ruler_qa_hotpot": "hotpotqa.json"}


@contextlib.contextmanager
def _replaced(module: Any, **replacements: Any) -> Iterator[None]:
    """Replaces globals of a module, and restores them on exit."""
    originals = {name: getattr(module, name) for name in replacements}
    vars(module).update(replacements)
    try:
        yield
    finally:
        vars(module).update(originals)


def members(name: str) -> list[str]:
    """Returns the RULER tasks that a task's or a suite's name stands for."""
    known = list(definitions("ruler"))
    groups = {"ruler": known, "ruler_generated": [n for n in known if n not in _QA_FILES]}
    return groups.get(name, [name] if name in known else [])


def jobs(name: str, inputs: TaskInputs, length: int, samples: int) -> Iterator[EvalJob]:
    if length < MIN_LENGTH:
        raise UserError(f"RULER needs a --length of at least {MIN_LENGTH}")
    # Importing this module downloads a sentence splitter, which only the essays need.
    with _replaced(nltk, download=lambda *_, **__: True), quietly():
        from lm_eval.tasks.ruler import prepare_niah
    config = load_definition("ruler", name)
    generate = config["custom_dataset"]
    # At the model's limit, the context is shortened to leave room for the rest.
    extra = _UNCOUNTED_TOKENS + sum(map(len, inputs.template_tokens()))
    size = min(length, inputs.limit - extra)

    def dataset(**_: Any) -> Any:
        module = sys.modules[generate.__module__]
        seed = inputs.random(name, length).getrandbits(32)
        random.seed(seed)
        np.random.seed(seed)
        with (
            _replaced(module, **_replacements(module, name, inputs, length, samples)),
            _replaced(prepare_niah, sent_tokenize=_sentences),
        ):
            return generate(max_seq_lengths=[size])

    config["custom_dataset"] = dataset
    rules = SuiteRules(str(size), inputs.uses_chat, max_tokens=size + extra)
    return suite_jobs(config, rules, inputs, length, samples)


def _replacements(
    module: Any, name: str, inputs: TaskInputs, length: int, samples: int
) -> dict[str, Any]:
    """Returns the globals to replace in the module that generates the task `name`."""

    def limit_samples(sampler: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        kwargs["num_samples"] = min(samples, kwargs.get("num_samples", 500))
        return sampler(*args, **kwargs)

    replacements: dict[str, Any] = {"get_tokenizer": lambda *_: inputs.tokenizer}
    for sampler in _SAMPLERS:
        if hasattr(module, sampler):
            replacements[sampler] = functools.partial(limit_samples, getattr(module, sampler))
    if hasattr(module, "RNG"):
        replacements["RNG"] = inputs.random(name)
    if hasattr(module, "get_haystack"):
        replacements["get_haystack"] = functools.partial(
            _haystack, module.get_haystack, inputs, length
        )
    if inputs.data and name in _QA_FILES:
        path = data_file(inputs.data, _QA_FILES[name])
        reader = "read_squad" if name == "ruler_qa_squad" else "read_hotpotqa"
        replacements[reader] = functools.partial(_questions, module, getattr(module, reader), path)
    return replacements


def _haystack(
    official: Callable[[str], Any], inputs: TaskInputs, length: int, type_haystack: str
) -> Any:
    """Stands in for lm-eval's `get_haystack`, and takes essays from the user's files if given."""
    if type_haystack != "essay":
        return official(type_haystack)
    if inputs.essays is None and not inputs.data:
        sys.modules[official.__module__].download_nltk_resources()
        return official(type_haystack)
    text = inputs.essays
    if text is None and inputs.data:
        path = data_file(inputs.data, "PaulGrahamEssays.json")
        contents = parse_json(read_utf8(path), path)
        if not isinstance(contents, dict) or not isinstance(contents.get("text"), str):
            raise UserError(f'{path} must be an object with the essays under "text"')
        text = contents["text"]
    if len(words := (text or "").split()) < length:
        raise UserError(f"the essays have only {len(words)} words; give {length} or more")
    return words


def _questions(module: Any, reader: Any, path: Path) -> Any:
    """Runs one of lm-eval's QA readers on a local file, bypassing its download and its cache."""
    contents = parse_json(read_utf8(path), path)
    try:
        with _replaced(module, download_json=lambda *_, **__: contents):
            return reader.__wrapped__()
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not in its data set's format ({error!r})") from error


def _sentences(text: str) -> list[str]:
    """Splits text into sentences, with an untrained splitter if NLTK's English data is missing."""
    try:
        return nltk.sent_tokenize(text)
    except LookupError:
        return nltk.PunktSentenceTokenizer().tokenize(text)
