"""Prints every command's tables to standard output, and progress and notes to standard error."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import rich.box
import rich.progress
import rich.table
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.status import Status
from rich.text import Text

MISSING = "-"

_stderr = Console(stderr=True, highlight=False)


class Table(NamedTuple):
    """Holds a table as plain text, for the terminal or the report's page.

    A cell's second line, such as a confidence interval, is shown as a remark on its first.
    """

    title: str
    headings: list[str]
    rows: list[list[str]]
    caption: str = ""


def format_optional(value: object, spec: str) -> str:
    return MISSING if value is None else format(value, spec)


def note(message: str) -> None:
    _stderr.print(Text(message), soft_wrap=True)


def spinner(message: str) -> Status:
    return _stderr.status(message)


def progress_bars() -> Progress:
    description, bar, *_ = Progress.get_default_columns()
    return Progress(
        description,
        bar,
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=_stderr,
        transient=not _stderr.is_terminal,
    )


def track[T](items: Sequence[T], description: str) -> Iterable[T]:
    """Yields the items while a progress bar counts them."""
    return rich.progress.track(
        items, description, console=_stderr, transient=not _stderr.is_terminal
    )


def print_line(text: str) -> None:
    Console().print(Text(text))


def print_tables(tables: Iterable[Table]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    for table in tables:
        rendered = rich.table.Table(
            title=table.title,
            title_justify="left",
            box=rich.box.SIMPLE_HEAD,
            padding=(0, 1, 0, 0),
            show_edge=False,
        )
        for index, heading in enumerate(table.headings):
            rendered.add_column(heading, justify="left" if index == 0 else "right", overflow="fold")
        for row in table.rows:
            rendered.add_row(*map(_cell, row))
        console.print(rendered)
        if table.caption:
            console.print(table.caption, style="dim")
        console.print()


def _cell(text: str) -> Text:
    first, separator, rest = text.partition("\n")
    return Text.assemble(first, (separator + rest, "dim"))
