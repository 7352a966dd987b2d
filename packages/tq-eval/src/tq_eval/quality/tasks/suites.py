"""lm-eval's tasks as jobs. The prompts, the generation limits and the metrics are its own."""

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

from tq_eval.engines import Engine
from tq_eval.errors import UserError
from tq_eval.files import digest
from tq_eval.harness import TurboQuantLM
from tq_eval.prompts import render_chat
from tq_eval.tasks.job import Job, Material, Outcome


@functools.cache
def definitions(suite: str) -> dict[str, Path]:
    """The files of a suite's tasks, by name. lm-eval's own index reads ten thousand others too."""
    paths = sorted((Path(lm_eval.tasks.__file__).parent / suite).glob("*.yaml"))
    configs = {path: load_yaml(path, resolve_func=False) for path in paths}
    return {config["task"]: path for path, config in configs.items() if "group" not in config}


def load_definition(suite: str, name: str) -> dict[str, Any]:
    with quietly():
        return load_yaml(definitions(suite)[name])


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """lm-eval's generators print as they go, and draw progress bars over ours."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


class Rules(NamedTuple):
    """`metric` names one of the scores that a task returns. `max_tokens` includes the answer."""

    metric: str
    chat: bool
    max_tokens: int


def suite_jobs(
    config: dict[str, Any], rules: Rules, material: Material, length: int, samples: int
) -> Iterator[Job]:
    try:
        with quietly():
            task = ConfigurableTask(config=config)
            task.build_all_requests(
                limit=samples,
                apply_chat_template=rules.chat,
                fewshot_as_multiturn=True,
                chat_template=functools.partial(render_chat, material.tokenizer),
            )
    except OSError as error:
        raise UserError(
            f"cannot fetch the data of {config['task']} ({error}); with no network, use --data"
        ) from error

    def run(request: Any, engine: Engine, _: list[int]) -> Iterator[Outcome]:
        model = TurboQuantLM.on(engine, material.tokenizer, rules.max_tokens)
        (answer,) = model.generate_until([request])
        score = task.process_results(request.doc, [answer])[rules.metric]
        expected = " | ".join(map(str, request.doc.get("outputs") or request.doc["answers"]))
        yield {"values": {"score": [float(score)]}, "expected": expected, "answer": answer}

    for request in task.instances:
        name = digest((request.doc_id, request.args[0]))
        yield Job(config["task"], length, rules.max_tokens, [name], functools.partial(run, request))


def data_file(folder: Path, name: str) -> Path:
    """Archives of both suites unpack into a `data` folder."""
    for path in folder / name, folder / "data" / name:
        if path.is_file():
            return path
    raise UserError(f"there is no {name} in {folder}")
