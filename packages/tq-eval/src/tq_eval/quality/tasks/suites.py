"""Turns lm-eval's tasks into jobs, keeping their prompts, generation limits and metrics."""

import contextlib
import functools
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import lm_eval.tasks
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml

from tq_eval.engines.base import EvalEngine
from tq_eval.errors import UserError
from tq_eval.files import digest
from tq_eval.harness import TurboQuantLM
from tq_eval.inputs import render_chat
from tq_eval.quality.tasks.job import EvalJob, Outcome, TaskInputs


@functools.cache
def definitions(suite: str) -> dict[str, Path]:
    """Returns the YAML file of each task in a suite.

    lm-eval's own index is slow to build, because it reads the files of every other suite too.
    """
    paths = sorted((Path(lm_eval.tasks.__file__).parent / suite).glob("*.yaml"))
    configs = {path: load_yaml(path, resolve_func=False) for path in paths}
    return {config["task"]: path for path, config in configs.items() if "group" not in config}


def load_definition(suite: str, name: str) -> dict[str, Any]:
    with quietly():
        return load_yaml(definitions(suite)[name])


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silences lm-eval, whose messages and progress bars would overwrite those of `tq`."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


class SuiteRules(NamedTuple):
    """`metric` names one of the scores that a task returns. `max_tokens` includes the answer."""

    metric: str
    chat: bool
    max_tokens: int


def suite_jobs(
    config: dict[str, Any], rules: SuiteRules, inputs: TaskInputs, length: int, samples: int
) -> Iterator[EvalJob]:
    try:
        with quietly():
            task = ConfigurableTask(config=config)
            task.build_all_requests(
                limit=samples,
                apply_chat_template=rules.chat,
                fewshot_as_multiturn=True,
                chat_template=functools.partial(render_chat, inputs.tokenizer),
            )
    except OSError as error:
        raise UserError(
            f"cannot fetch the data of {config['task']} ({error}); with no network, use --data"
        ) from error

    def run(request: Any, engine: EvalEngine, _: list[int]) -> Iterator[Outcome]:
        model = TurboQuantLM.on(engine, inputs.tokenizer, rules.max_tokens)
        (answer,) = model.generate_until([request])
        score = task.process_results(request.doc, [answer])[rules.metric]
        expected = " | ".join(map(str, request.doc.get("outputs") or request.doc["answers"]))
        yield {"values": {"score": [float(score)]}, "expected": expected, "answer": answer}

    for request in task.instances:
        name = digest((request.doc_id, request.args[0]))
        yield EvalJob(
            config["task"], length, rules.max_tokens, [name], functools.partial(run, request)
        )


def data_file(folder: Path, name: str) -> Path:
    """Finds a file in `folder` or in `folder/data`, where both suites' archives unpack."""
    for path in folder / name, folder / "data" / name:
        if path.is_file():
            return path
    raise UserError(f"there is no {name} in {folder}")
