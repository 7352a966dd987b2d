"""The `tq` command. Commands import their work when they run, which keeps `--help` quick."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tq_eval.commands.calibrate import calibrate
from tq_eval.commands.evaluate import evaluate
from tq_eval.commands.options import DEFAULT_MODEL, Json, Model, Presets, Text, distinct
from tq_eval.commands.plan import plan
from tq_eval.commands.report import report
from tq_eval.commands.serve import serve
from tq_eval.errors import is_user_error, message
from tq_eval.files import write_json
from tq_eval.requirements import require


class _PlainErrors(TyperGroup):
    """In every command, an error that is the user's to mend gets a message and no traceback."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (OSError, ValueError, MemoryError, RuntimeError) as error:
            if not is_user_error(error):
                raise
            typer.echo(f"Error: {message(error)}", err=True)
            raise typer.Exit(1) from error


app = typer.Typer(
    cls=_PlainErrors, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)


@app.callback()
def main() -> None:
    """Measure TurboQuant KV-cache compression."""


@app.command()
def compare(
    model: Model = DEFAULT_MODEL,
    text: Text = None,
    preset: Presets = None,
    tokens: Annotated[
        int, typer.Option(min=256, max=1 << 22, help="How much of the text to use.")
    ] = 2048,
    json: Json = None,
) -> None:
    """Compare the exact cache, FP8 and TurboQuant in size, fidelity and speed."""
    from tq_eval.compare import compare_caches

    distinct(json, text)
    write_json(json, compare_caches(model, text, preset or ["tq4"], tokens))


app.command()(plan)
app.command("eval")(evaluate)
app.command()(report)
app.command()(calibrate)


@app.command()
def validate(json: Json = None) -> None:
    """Check the paper's claims: distortion, bias, ranking, needles and size."""
    from tq_eval.validate import validate

    checks = validate()
    write_json(json, [check._asdict() | {"passed": check.passed} for check in checks])
    if not all(check.passed for check in checks):
        raise typer.Exit(1)


bench = typer.Typer(no_args_is_help=True, help="Time TurboQuant beside its rivals.")
app.add_typer(bench, name="bench")
bench.command()(serve)


@bench.command()
def kernels(
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Written as results come.")
    ] = None,
    rehearse: Annotated[bool, typer.Option(help="Run every section at a tiny size.")] = False,
) -> None:
    """Decode and prefill attention beside the fastest rival, on the GPU if there is one."""
    from tq_eval.bench.kernels import bench_kernels

    if not bench_kernels(json, rehearse):
        raise typer.Exit(1)


@bench.command()
def generate(
    model: Model = DEFAULT_MODEL,
    preset: Presets = None,
    context: Annotated[
        list[int] | None,
        typer.Option(help="May be given more than once.", show_default="256, 8192"),
    ] = None,
    json: Json = None,
) -> None:
    """A whole model's prefill and decoding, beside transformers' own cache."""
    from tq_eval.bench.generate import bench_generate

    write_json(json, bench_generate(model, preset or ["tq4"], context or [256, 8192]))


@bench.command()
def search(
    text: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True, dir_okay=False, help="UTF-8 files.", show_default="Python's manual"
        ),
    ] = None,
    sentences: Annotated[
        int, typer.Option(min=400, max=1 << 20, help="At most this many.")
    ] = 12000,
    json: Json = None,
) -> None:
    """Nearest-neighbour search beside faiss, on all-MiniLM-L6-v2 embeddings."""
    require("faiss", "search")
    distinct(json, *text or [])
    from tq_eval.bench.search import bench_search

    write_json(json, bench_search(text or [], sentences))
