"""The page: no script, and nothing to fetch. The template escapes every value."""

import base64
from pathlib import Path

import jinja2

from tq_eval.files import write_utf8
from tq_eval.names import label
from tq_eval.report.plots import Plot, fidelity_plot, plots_of
from tq_eval.results import Results, Run
from tq_eval.summary import changed_answers
from tq_eval.tables import tables

_SHOWN_ANSWERS = 50


def write_page(files: list[Results], path: Path, plot_folder: Path | None) -> None:
    overview, plots = fidelity_plot(files), [plots_of(file) for file in files]
    sections = [
        {
            "header": file.header,
            "name": file.path.name,
            "runs": dict.fromkeys((run.command, run.machine) for run in file.of(Run)),
            "plots": own,
            "tables": tables(file),
            "changed": changed_answers(file),
        }
        for file, own in zip(files, plots, strict=True)
    ]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tq_eval.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html").render(
        overview=overview, sections=sections, shown=_SHOWN_ANSWERS, address=_address, label=label
    )
    if plot_folder:
        plot_folder.mkdir(parents=True, exist_ok=True)
        named = {overview.name: overview} if overview else {}
        for file, own in zip(files, plots, strict=True):
            named |= {f"{file.path.stem}-{plot.name}": plot for plot in own}
        for name, plot in named.items():
            write_utf8(plot_folder / f"{name}.svg", plot.svg)
    write_utf8(path, page)


def _address(plot: Plot) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(plot.svg.encode()).decode()
