"""Starts the engine that a setup names."""

import contextlib
import functools
from collections.abc import Callable

from tq_eval.engines.base import EngineSetup, EvalEngine
from tq_eval.inputs import load_model

EngineStarter = Callable[[str], contextlib.AbstractContextManager[EvalEngine]]
"""Takes a cache's name, and returns a context manager that runs an engine with that cache."""


def engine_starter(setup: EngineSetup) -> EngineStarter:
    """Returns a starter. transformers loads the model only once, and vLLM at every start."""
    if setup.engine == "vllm":
        from tq_eval.engines.vllm import start_vllm

        return functools.partial(start_vllm, setup)

    from tq_eval.engines.hf import TransformersEngine

    load_once = functools.cache(load_model)

    def start(cache: str) -> contextlib.AbstractContextManager[EvalEngine]:
        model, tokenizer = load_once(setup.model, setup.dtype)
        return contextlib.nullcontext(TransformersEngine(model, tokenizer, cache))

    return start
