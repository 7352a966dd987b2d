"""Reads and appends to result files, the JSON Lines logs of `tq eval` and `tq bench serve`.

Each measurement is appended as it finishes, so that an interrupted run can be resumed.
"""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO

from filelock import lock_descriptor
from pydantic import BaseModel, Field, FiniteFloat, TypeAdapter, ValidationError

from tq_eval.errors import UserError
from tq_eval.files import decode_utf8, digest, numbered_lines
from tq_eval.results.provenance import Provenance

DEFAULT_FOLDER = Path("tq-results")

Metric = Literal["score", "kl", "top1", "nll"]


class ResultHeader(BaseModel):
    """This is a file's first line. Only a run with an equal header may add to the file."""

    format: Literal["turboquant-results"] = "turboquant-results"
    version: Literal[1] = 1
    model: str
    engine: str
    settings: dict[str, Any]


class ScoredSample(BaseModel):
    """Holds one cache's result on one passage or question.

    `id` is a hash of the input, which pairs the sample with those of the other caches.
    """

    kind: Literal["sample"] = "sample"
    cache: str
    task: str
    length: int
    id: str
    values: dict[Metric, Annotated[list[FiniteFloat], Field(min_length=1)]]
    bits: float | None = None
    depth: float | None = None
    expected: str | None = None
    answer: str | None = None

    @property
    def key(self) -> tuple[str, str, int, str]:
        return self.cache, self.task, self.length, self.id


class ServingResult(BaseModel):
    """Holds one server's figures at one prompt length.

    Times are medians. Figures that a failed case did not reach are `None`.
    """

    kind: Literal["load"] = "load"
    cache: str
    context: int
    status: Literal["ok", "failed", "stalled"]
    cause: str | None = None
    capacity_tokens: int | None = None
    first_token_ms: float | None = None
    per_token_ms: float | None = None
    output_tokens_per_second: float | None = None
    peak_host_bytes: int | None = None
    peak_gpu_bytes: int | None = None


Entry = Provenance | ScoredSample | ServingResult
_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="kind")])


@dataclass
class ResultFile:
    path: Path
    header: ResultHeader
    entries: list[Entry]
    stream: TextIO | None = None
    """This is set only while `resume` holds the file open."""

    def of[E: Entry](self, kind: type[E]) -> list[E]:
        """Returns the entries of one class, in the order in which they were written."""
        return [entry for entry in self.entries if isinstance(entry, kind)]

    def add(self, entry: Entry) -> None:
        """Appends the entry, and returns once it is on the disk."""
        assert self.stream, "only a file that was opened by resume() can be added to"
        _append_line(self.stream, _ENTRY.dump_json(entry, exclude_none=True).decode())
        self.entries.append(entry)


def _append_line(stream: TextIO, line: str) -> None:
    stream.write(line + "\n")
    stream.flush()
    os.fsync(stream.fileno())


def read_results(path: Path) -> ResultFile:
    return _parse(path)[0]


def _parse(path: Path) -> tuple[ResultFile, int]:
    """Returns the file and its length in bytes, both without a line that a crash cut short."""
    contents = path.read_bytes()
    size = _intact_size(contents)
    lines = numbered_lines(decode_utf8(io.BytesIO(contents[:size]), path)) or [(1, "")]
    try:
        header = ResultHeader.model_validate_json(lines[0][1])
    except ValidationError as error:
        raise UserError(
            f"{path} is not a result file of this version of tq eval or tq bench serve"
        ) from error
    entries = []
    for number, line in lines[1:]:
        try:
            entries.append(_ENTRY.validate_json(line))
        except ValidationError as error:
            first = error.errors()[0]
            cause = " ".join([*map(str, first["loc"][1:]), first["msg"]])
            raise UserError(f"{path}, line {number}: {cause}; delete that line") from error
    return ResultFile(path, header, entries), size


def _intact_size(contents: bytes) -> int:
    complete_lines, newline, last_line = contents.rpartition(b"\n")
    if not newline:
        return len(contents)
    try:
        # An editor may have removed the line feed after a complete entry.
        _ENTRY.validate_json(last_line)
    except ValidationError:
        return len(complete_lines + newline)
    return len(contents)


@contextlib.contextmanager
def resume(path: Path | None, header: ResultHeader) -> Iterator[ResultFile]:
    """Opens and locks a result file for appending, and creates it if need be.

    Without a path, the file is named after the model and the settings.
    """
    if path is None:
        name = re.sub(r"[^\w.-]+", "-", Path(header.model).name)
        path = DEFAULT_FOLDER / f"{name}-{digest(header.model_dump_json())[:8]}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        if not lock_descriptor(file.fileno(), blocking=False):
            raise UserError(f"another run is writing to {path}")
        if not path.stat().st_size:
            _append_line(file, header.model_dump_json(exclude_none=True))
        results, size = _parse(path)
        _check_same(path, results.header, header)
        file.truncate(size)
        if not path.read_bytes().endswith(b"\n"):
            file.write("\n")
        results.stream = file
        yield results


def _check_same(path: Path, old: ResultHeader, new: ResultHeader) -> None:
    before = {"model": old.model, "engine": old.engine, **old.settings}
    now = {"model": new.model, "engine": new.engine, **new.settings}
    for name in before | now:
        if before.get(name) != now.get(name):
            raise UserError(
                f"{path} holds results with {name} {before.get(name)!r}, not {now.get(name)!r}; "
                "choose another --output"
            )
