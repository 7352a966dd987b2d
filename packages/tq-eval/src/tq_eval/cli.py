"""The `tq` command. Commands import their work when they run, which keeps `--help` quick."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Model = Annotated[str, typer.Option(help="A Hugging Face model or a folder.")]
Presets = Annotated[
    list[str] | None, typer.Option(help="May be given more than once.", show_default="tq4")
]


@app.callback()
def main() -> None:
    """Measure TurboQuant KV-cache compression."""


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error


@app.command()
def compare(
    model: Model = DEFAULT_MODEL,
    text: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="A UTF-8 file.", show_default="Python's manual"
        ),
    ] = None,
    preset: Presets = None,
    tokens: Annotated[
        int, typer.Option(min=256, max=1 << 22, help="How much of the text to use.")
    ] = 2048,
) -> None:
    """Compare the exact cache, FP8 and TurboQuant in size, fidelity and speed."""
    with _plain_errors():
        from tq_eval.compare import compare_caches

        compare_caches(model, text, preset or ["tq4"], tokens)


@app.command()
def validate() -> None:
    """Check the paper's claims: distortion, bias, ranking, needles and size."""
    from tq_eval.validate import validate

    if not validate():
        raise typer.Exit(1)


bench = typer.Typer(no_args_is_help=True, help="Time TurboQuant beside its rivals.")
app.add_typer(bench, name="bench")


@bench.command()
def kernels(
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Written as results come.")
    ] = None,
    rehearse: Annotated[bool, typer.Option(help="Run every section at a tiny size.")] = False,
) -> None:
    """Decode and prefill attention beside the fastest rival, on the GPU if there is one."""
    with _plain_errors():
        import torch

        if rehearse and not torch.cuda.is_available():
            os.environ["TRITON_INTERPRET"] = "1"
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
) -> None:
    """A whole model's prefill and decoding, beside transformers' own cache."""
    with _plain_errors():
        from tq_eval.bench.generate import bench_generate

        bench_generate(model, preset or ["tq4"], context or [256, 8192])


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
) -> None:
    """Nearest-neighbour search beside faiss, on all-MiniLM-L6-v2 embeddings."""
    with _plain_errors():
        if not importlib.util.find_spec("faiss"):
            raise ValueError("this needs faiss: install faiss-cpu")
        from tq_eval.bench.search import bench_search

        bench_search(text or [], sentences)
