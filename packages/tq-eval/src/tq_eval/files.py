"""Reads and writes text files. A file that cannot be used raises an error that names it."""

import hashlib
import io
import json
from pathlib import Path
from typing import Any, BinaryIO

from tq_eval.errors import UserError


def read_utf8(path: Path, characters: int = -1) -> str:
    with path.open("rb") as file:
        return decode_utf8(file, path, characters)


def decode_utf8(stream: BinaryIO, path: Path, characters: int = -1) -> str:
    try:
        with io.TextIOWrapper(stream, encoding="utf-8-sig") as file:
            text = file.read(characters)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text (it holds NUL bytes); save it as UTF-8")
    return text


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """Returns the lines that are not blank, each with its line number.

    Only a line feed ends a line, because a JSON string may hold other Unicode line breaks.
    """
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def parse_json(text: str, source: object) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{source} is not valid JSON: {error}") from error


def write_utf8(path: Path, text: str) -> None:
    """Replaces the file atomically. Undecodable bytes, which paths may hold, are escaped."""
    from tq_core.atomic import write_file  # Imports PyTorch, which would slow `tq --help`.

    write_file(path, text.encode("utf-8", "backslashreplace"))


def digest(value: object) -> str:
    """Returns a short hash of the value's `repr`. Result files identify inputs by it."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
