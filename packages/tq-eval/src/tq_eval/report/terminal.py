"""Tables on standard output; progress and notes on standard error."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import rich.box
import rich.table
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.status import Status
from rich.text import Text

MISSING = "-"

_COMPACT: dict[str, Any] = {
    "box": rich.box.SIMPLE_HEAD,
    "padding": (0, 1, 0, 0),
    "show_edge": False,
    "title_justify": "left",
}
_stderr = Console(stderr=True, highlight=False)


class Table(NamedTuple):
    """Plain text, for the terminal or a page. A cell's second line is a remark on its first."""

    title: str
    headings: list[str]
    rows: list[list[str]]
    caption: str = ""


def figure(value: object, style: str) -> str:
    return MISSING if value is None else format(value, style)


def note(message: str) -> None:
    _stderr.print(Text(message), soft_wrap=True)


def working(message: str) -> Status:
    return _stderr.status(message)


def progress_bars() -> Progress:
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=_stderr, transient=not _stderr.is_terminal)


def show(tables: Iterable[Table]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    for table in tables:
        drawn = rich.table.Table(title=table.title, **_COMPACT)
        for heading in table.headings:
            drawn.add_column(heading, justify="right" if drawn.columns else "left", overflow="fold")
        for row in table.rows:
            drawn.add_row(*map(_cell, row))
        console.print(drawn)
        console.print(table.caption, style="dim", end="\n\n")


def _cell(text: str) -> Text:
    first, separator, rest = text.partition("\n")
    return Text.assemble(first, (separator + rest, "dim"))
