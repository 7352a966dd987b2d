"""Writes the report as one HTML page that runs no script and fetches nothing.

The template escapes every value, since model names and answers are arbitrary text.
"""

import base64
from pathlib import Path

import jinja2

from tq_eval.cache_names import cache_label
from tq_eval.files import write_utf8
from tq_eval.report.plots import Plot, fidelity_plot, plots_of
from tq_eval.report.tables import result_tables
from tq_eval.results.file import ResultFile
from tq_eval.results.provenance import Provenance
from tq_eval.results.summary import changed_answers

_SHOWN_ANSWERS = 50


def write_page(files: list[ResultFile], path: Path, plot_folder: Path | None) -> None:
    overview = fidelity_plot(files)
    plots_by_file = [plots_of(file) for file in files]
    sections = [
        {
            "header": file.header,
            "name": file.path.name,
            "runs": dict.fromkeys(
                (run.command, run.machine, run.commit) for run in file.of(Provenance)
            ),
            "plots": plots,
            "tables": result_tables(file),
            "changed": changed_answers(file),
        }
        for file, plots in zip(files, plots_by_file, strict=True)
    ]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tq_eval.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html").render(
        overview=overview,
        sections=sections,
        shown=_SHOWN_ANSWERS,
        data_url=_data_url,
        label=cache_label,
    )
    if plot_folder:
        plot_folder.mkdir(parents=True, exist_ok=True)
        named = {overview.name: overview} if overview else {}
        for file, plots in zip(files, plots_by_file, strict=True):
            named |= {f"{file.path.stem}-{plot.name}": plot for plot in plots}
        for name, plot in named.items():
            write_utf8(plot_folder / f"{name}.svg", plot.svg)
    write_utf8(path, page)


def _data_url(plot: Plot) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(plot.svg.encode()).decode()
