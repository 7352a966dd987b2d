"""What `tq eval` can measure, by name."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tq_eval.errors import UserError
from tq_eval.requirements import require
from tq_eval.tasks import fidelity, needle
from tq_eval.tasks.job import Job, Material

__all__ = ["Job", "Material", "make_jobs"]

MIN_LENGTH = 256
_BUILT_IN = {
    "text": (fidelity.text_jobs, [2048]),
    "recall": (fidelity.recall_jobs, [2048]),
    "needle": (needle.jobs, [1024, 2048, 4096]),
}


class _Task(NamedTuple):
    jobs: Callable[[Material, int, int], Iterator[Job]]
    lengths: list[int]
    samples: int


def _resolve(name: str, limit: int) -> dict[str, _Task]:
    if name in _BUILT_IN:
        return {name: _Task(*_BUILT_IN[name], samples=2)}
    if name.startswith(("ruler", "niah", "longbench")):
        require("lm_eval", "tasks")
        from tq_eval.tasks import longbench, ruler

        suite, lengths = (longbench, [limit]) if name.startswith("long") else (ruler, [4096])
        if members := suite.members(name):
            return {m: _Task(functools.partial(suite.jobs, m), lengths, 50) for m in members}
    raise UserError(
        f"unknown task {name!r}; choose from {', '.join(_BUILT_IN)}, ruler, ruler_generated, "
        "longbench, or lm-eval's name for one of their tasks, such as niah_single_1"
    )


def make_jobs(
    names: Sequence[str], material: Material, lengths: Sequence[int], samples: int | None
) -> list[Job]:
    """With no `lengths` or `samples`, each task takes its own defaults."""
    if wrong := [length for length in lengths if not MIN_LENGTH <= length <= material.limit]:
        raise UserError(
            f"--length must be from {MIN_LENGTH} to {material.limit} for this model, not {wrong[0]}"
        )
    tasks = {key: task for name in names for key, task in _resolve(name, material.limit).items()}
    return [
        job
        for task in tasks.values()
        for length in sorted(set(lengths) or {min(n, material.limit) for n in task.lengths})
        for job in task.jobs(material, length, samples or task.samples)
    ]
