"""Resolves the names that `--task` accepts, and makes their jobs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tq_eval.errors import UserError, require
from tq_eval.quality.tasks import fidelity, needle
from tq_eval.quality.tasks.job import EvalJob, TaskInputs

MIN_LENGTH = 256


class TaskDefinition(NamedTuple):
    make_jobs: Callable[[TaskInputs, int, int], Iterator[EvalJob]]
    """Takes the inputs, a length in tokens and a number of samples."""
    default_lengths: list[int]
    default_samples: int


_BUILT_IN = {
    "text": TaskDefinition(fidelity.text_jobs, [2048], 2),
    "recall": TaskDefinition(fidelity.recall_jobs, [2048], 2),
    "needle": TaskDefinition(needle.jobs, [1024, 2048, 4096], 2),
}
_SUITE_SAMPLES = 50


def _resolve(name: str, limit: int) -> dict[str, TaskDefinition]:
    """Returns the task of this name, or all the tasks of the suite of this name."""
    if name in _BUILT_IN:
        return {name: _BUILT_IN[name]}
    if name.startswith(("ruler", "niah", "longbench")):
        require("lm_eval", "tasks")
        from tq_eval.quality.tasks import longbench, ruler

        suite, lengths = (longbench, [limit]) if name.startswith("longbench") else (ruler, [4096])
        if members := suite.members(name):
            return {
                task: TaskDefinition(functools.partial(suite.jobs, task), lengths, _SUITE_SAMPLES)
                for task in members
            }
    raise UserError(
        f"unknown task {name!r}; choose from {', '.join(_BUILT_IN)}, ruler, ruler_generated, "
        "longbench, or lm-eval's name for one of their tasks, such as niah_single_1"
    )


def make_jobs(
    names: Sequence[str], inputs: TaskInputs, lengths: Sequence[int], samples: int | None
) -> list[EvalJob]:
    """Returns the named tasks' jobs. Without `lengths` or `samples`, a task uses its defaults."""
    if wrong := [length for length in lengths if not MIN_LENGTH <= length <= inputs.limit]:
        raise UserError(
            f"--length must be from {MIN_LENGTH} to {inputs.limit} for this model, not {wrong[0]}"
        )
    tasks: dict[str, TaskDefinition] = {}
    for name in names:
        tasks |= _resolve(name, inputs.limit)
    jobs: list[EvalJob] = []
    for task in tasks.values():
        task_lengths = lengths or [min(length, inputs.limit) for length in task.default_lengths]
        for length in sorted(set(task_lengths)):
            jobs += task.make_jobs(inputs, length, samples or task.default_samples)
    return jobs
