"""Makes LongBench's jobs, with data from the hub or from its own JSON Lines files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets

from tq_eval.errors import UserError
from tq_eval.files import numbered_lines, parse_json, read_utf8
from tq_eval.quality.tasks.job import EvalJob, TaskInputs
from tq_eval.quality.tasks.suites import (
    SuiteRules,
    data_file,
    definitions,
    load_definition,
    suite_jobs,
)

_WITHOUT_CHAT = {"trec", "triviaqa", "samsum", "lsht", "lcc", "repobench-p"}
"""LongBench uses no chat template for these few-shot and code tasks."""
_FIELDS = {"input": str, "context": str, "answers": list}


def members(name: str) -> list[str]:
    """Returns the LongBench tasks that a task's or a suite's name stands for."""
    known = list(definitions("longbench"))
    if name in ("longbench", "longbench_e"):
        return [task for task in known if task.endswith("_e") == name.endswith("_e")]
    return [name] if name in known else []


def jobs(name: str, inputs: TaskInputs, length: int, samples: int) -> Iterator[EvalJob]:
    """Yields a job for each question. A prompt that is longer than `length` loses its middle."""
    config = load_definition("longbench", name)
    subset = config["dataset_name"]
    if config["generation_kwargs"]["max_gen_toks"] > length // 2:
        raise UserError(f"{name} needs a longer --length than {length}")
    if inputs.data:
        documents = _read(data_file(inputs.data, f"{subset}.jsonl"), samples)
        config["custom_dataset"] = lambda **_: {"test": datasets.Dataset.from_list(documents)}
    chat = inputs.uses_chat and subset.removesuffix("_e") not in _WITHOUT_CHAT
    return suite_jobs(config, SuiteRules("score", chat, length), inputs, length, samples)


def _read(path: Path, count: int) -> list[dict[str, Any]]:
    documents = []
    for number, line in numbered_lines(read_utf8(path))[:count]:
        row = parse_json(line, f"{path}, line {number}")
        for field, kind in _FIELDS.items():
            if not isinstance(row, dict) or not isinstance(row.get(field), kind):
                raise UserError(f"{path}, line {number}: {field!r} must be a {kind.__name__}")
        documents.append(
            {
                "question": row["input"],
                "context": row["context"],
                "answers": list(map(str, row["answers"])),
                "all_classes": row.get("all_classes") or [],
            }
        )
    if not documents:
        raise UserError(f"{path} is empty")
    return documents
