from pathlib import Path
from typing import Annotated

import typer

from tq_eval.cli import options
from tq_eval.errors import UserError


def report(
    results: Annotated[
        list[Path] | None,
        typer.Argument(
            exists=True,
            help="Files of tq eval and tq bench serve, or folders of them.",
            show_default="tq-results/",
        ),
    ] = None,
    output: Annotated[
        Path, typer.Option(dir_okay=False, callback=options.writable, help="The page.")
    ] = Path("tq-report.html"),
    plots: Annotated[
        Path | None, typer.Option(file_okay=False, help="Also save the plots here, as SVG.")
    ] = None,
    json: options.Json = None,
) -> None:
    """Make one self-contained HTML page from result files."""
    from tq_eval.results.file import DEFAULT_FOLDER, read_results

    paths = [
        path
        for given in results or [DEFAULT_FOLDER]
        for path in ([given] if given.is_file() else sorted(given.glob("*.jsonl")))
    ]
    if not paths:
        places = ", ".join(map(str, results or [DEFAULT_FOLDER]))
        raise UserError(f"there are no results in {places}; run tq eval or tq bench serve first")
    options.refuse_overwrite(output, json, *paths)
    options.refuse_overwrite(json, *paths)
    files = [read_results(path) for path in dict.fromkeys(paths)]

    from tq_eval.report.page import write_page
    from tq_eval.results.export import write_json
    from tq_eval.results.summary import as_json

    write_page(files, output, plots)
    write_json(json, "report", {"files": [as_json(file) for file in files]})
    typer.echo(f"Wrote {output}")
