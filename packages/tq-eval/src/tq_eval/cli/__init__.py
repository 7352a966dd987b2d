"""Defines the `tq` command. Commands import their work as they run, so `--help` stays quick."""

from typing import Any

import typer
from typer.core import TyperGroup

from tq_eval.cli import bench, calibrate, compare, evaluate, plan, report, validate
from tq_eval.errors import error_message, is_user_error


class _PlainErrors(TyperGroup):
    """Prints a message instead of a traceback for an error that the user can fix."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (OSError, ValueError, MemoryError, RuntimeError) as error:
            if not is_user_error(error):
                raise
            typer.echo(f"Error: {error_message(error)}", err=True)
            raise typer.Exit(1) from error


app = typer.Typer(
    cls=_PlainErrors,
    help="Measure TurboQuant KV-cache compression.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("compare")(compare.compare)
app.command("plan")(plan.plan)
app.command("eval")(evaluate.evaluate)
app.command("report")(report.report)
app.command("calibrate")(calibrate.calibrate)
app.command("validate")(validate.validate)
app.add_typer(bench.app, name="bench")
