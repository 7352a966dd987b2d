"""Defines the options that several commands share."""

import os
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tq_eval.errors import UserError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class EngineName(StrEnum):
    transformers = "transformers"
    vllm = "vllm"


def writable(path: Path | None) -> Path | None:
    """Checks that the file can be created, so that a long run does not fail at its end."""
    if path and not path.exists() and not os.access(path.parent, os.W_OK):
        raise typer.BadParameter(f"the folder {path.parent} is missing or cannot be written")
    return path


def refuse_overwrite(written: Path | None, *others: Path | None) -> None:
    """Raises `UserError` if a file to be written is also one of the command's other files."""
    if written and any(other and other.resolve() == written.resolve() for other in others):
        raise UserError(f"{written} is named twice, and would be overwritten")


def token_count(text: str) -> int:
    """Parses a length such as `4096` or `4k`, where `k` is 1,024."""
    if not (match := re.fullmatch(r"([1-9]\d{0,8})([kK]?)", text)):
        raise typer.BadParameter(f"{text!r} is not a number of tokens, such as 4096 or 4k")
    return int(match[1]) * (1024 if match[2] else 1)


_MODEL_HELP = "A Hugging Face model or a folder."
Model = Annotated[str, typer.Option(help=_MODEL_HELP)]
ModelArgument = Annotated[str, typer.Argument(help=_MODEL_HELP)]
Presets = Annotated[
    list[str] | None, typer.Option(help="May be given more than once.", show_default="tq4")
]
Text = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="A UTF-8 file.", show_default="Python's manual"),
]
Json = Annotated[
    Path | None,
    typer.Option(dir_okay=False, callback=writable, help="Also write the figures to this file."),
]
Output = Annotated[
    Path | None,
    typer.Option(
        dir_okay=False,
        help="The result file, which is resumed if it exists.",
        show_default="in tq-results/",
    ),
]
