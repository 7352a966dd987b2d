"""Result files: JSON Lines, appended to as samples finish, so that a run can be resumed."""

import contextlib
import fcntl
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO, TypeVar

from pydantic import BaseModel, Field, FiniteFloat, TypeAdapter, ValidationError

from tq_eval.errors import UserError
from tq_eval.files import decode_utf8, digest, numbered_lines

FOLDER = Path("tq-results")


class Header(BaseModel):
    """The first line. Only a run with the same one may add to the file."""

    format: Literal["turboquant-results"] = "turboquant-results"
    version: Literal[1] = 1
    model: str
    engine: str
    settings: dict[str, Any]


class Run(BaseModel):
    kind: Literal["run"] = "run"
    command: str
    machine: str


class Sample(BaseModel):
    """One passage or question. `id` is a digest of its input, and pairs it across caches."""

    kind: Literal["sample"] = "sample"
    cache: str
    task: str
    length: int
    id: str
    values: dict[
        Literal["score", "kl", "top1", "nll"], Annotated[list[FiniteFloat], Field(min_length=1)]
    ]
    bits: float | None = None
    depth: float | None = None
    expected: str | None = None
    answer: str | None = None

    @property
    def key(self) -> tuple[str, str, int, str]:
        return self.cache, self.task, self.length, self.id


class Load(BaseModel):
    """One server under one load. Times are medians; figures that were not reached are `None`."""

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


Entry = Run | Sample | Load
_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="kind")])
_Kind = TypeVar("_Kind", Run, Sample, Load)


@dataclass
class Results:
    path: Path
    header: Header
    entries: list[Entry]
    file: TextIO | None = None

    def of(self, kind: type[_Kind]) -> list[_Kind]:
        return [entry for entry in self.entries if isinstance(entry, kind)]

    def add(self, entry: Entry) -> None:
        """It is on the disk when this returns."""
        _append(self.file, entry)
        self.entries.append(entry)


def _append(file: Any, line: BaseModel) -> None:
    file.write(line.model_dump_json(exclude_none=True) + "\n")
    file.flush()
    os.fsync(file.fileno())


def read_results(path: Path) -> Results:
    return _parse(path)[0]


def _parse(path: Path) -> tuple[Results, int]:
    """Also gives the length in bytes without a last line that a crash left unfinished."""
    contents = path.read_bytes()
    size = contents.rfind(b"\n") + 1 or len(contents)
    with contextlib.suppress(ValidationError):
        _ENTRY.validate_json(contents[size:])
        size = len(contents)
    lines = numbered_lines(decode_utf8(io.BytesIO(contents[:size]), path)) or [(1, "")]
    try:
        header = Header.model_validate_json(lines[0][1])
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
    return Results(path, header, entries), size


@contextlib.contextmanager
def resume(path: Path | None, header: Header) -> Iterator[Results]:
    """Open a file to add to. The default one is named after the model and the settings."""
    if path is None:
        name = re.sub(r"[^\w.-]+", "-", Path(header.model).name)
        path = FOLDER / f"{name}-{digest(header.model_dump_json())[:8]}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UserError(f"another run is writing to {path}") from error
        if not path.stat().st_size:
            _append(file, header)
        results, size = _parse(path)
        _check_same(path, results.header, header)
        file.truncate(size)
        if not path.read_bytes().endswith(b"\n"):
            file.write("\n")
        results.file = file
        yield results


def _check_same(path: Path, old: Header, new: Header) -> None:
    before, now = ({"model": h.model, "engine": h.engine, **h.settings} for h in (old, new))
    for name in before | now:
        if before.get(name) != now.get(name):
            raise UserError(
                f"{path} holds results with {name} {before.get(name)!r}, not {now.get(name)!r}; "
                "choose another --output"
            )
