"""Defines the `tq bench` commands."""

from pathlib import Path
from typing import Annotated

import typer

from tq_eval.cache_names import EXACT, FP8, VLLM_TURBOQUANT
from tq_eval.cli import options
from tq_eval.errors import require

app = typer.Typer(no_args_is_help=True, help="Time TurboQuant against the alternatives.")


@app.command()
def serve(
    *,
    flags: Annotated[
        list[str] | None, typer.Argument(help="After --, flags for every vllm serve.")
    ] = None,
    model: options.Model = options.DEFAULT_MODEL,
    preset: options.Presets = None,
    rival: Annotated[
        list[str] | None,
        typer.Option(
            help="One of vLLM's own --kv-cache-dtype values, to run beside exact and FP8. May be "
            "given more than once.",
            show_default=VLLM_TURBOQUANT,
        ),
    ] = None,
    context: Annotated[
        list[str] | None,
        typer.Option(
            help="Tokens in a prompt. May be given more than once.", show_default="1k, 4k"
        ),
    ] = None,
    output_tokens: Annotated[
        int, typer.Option(min=2, help="Tokens to generate for each request.")
    ] = 128,
    requests: Annotated[
        int, typer.Option(min=1, max=100_000, help="Requests to send for each context.")
    ] = 64,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, help="Requests at once.")] = 32,
    timeout: Annotated[
        int, typer.Option(min=1, help="Seconds that a start-up, or one load, may take.")
    ] = 900,
    output: options.Output = None,
    json: options.Json = None,
) -> None:
    """Load vllm serve with the exact cache, FP8, vLLM's TurboQuant and each preset in turn."""
    options.refuse_overwrite(json, output)
    contexts = sorted(set(map(options.token_count, context or ["1k", "4k"])))

    from tq_cache import get_preset
    from tq_eval.bench.serve import Workload, bench_serve
    from tq_eval.report.tables import result_tables
    from tq_eval.report.terminal import print_tables
    from tq_eval.results import summary
    from tq_eval.results.export import write_json

    presets = [get_preset(name).name for name in preset or ["tq4"]]
    caches = list(dict.fromkeys([EXACT, FP8, *(rival or [VLLM_TURBOQUANT]), *presets]))
    workload = Workload(model, contexts, output_tokens, requests, concurrency, flags or [])
    results = bench_serve(workload, caches, timeout, output)
    print_tables(result_tables(results))
    write_json(json, "bench serve", summary.as_json(results), engine="vllm")
    if any(case.status != "ok" for case in summary.serving(results) if case.cache in caches):
        raise typer.Exit(1)


@app.command()
def kernels(
    json: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Write the figures to this file after each result."),
    ] = None,
    rehearse: Annotated[bool, typer.Option(help="Run every section at a tiny size.")] = False,
) -> None:
    """Time decode and prefill attention against the fastest rival, on the GPU if there is one."""
    from tq_eval.bench.kernels import bench_kernels

    if not bench_kernels(json, rehearse):
        raise typer.Exit(1)


@app.command()
def generate(
    model: options.Model = options.DEFAULT_MODEL,
    preset: options.Presets = None,
    context: Annotated[
        list[int] | None,
        typer.Option(help="May be given more than once.", show_default="256, 8192"),
    ] = None,
    json: options.Json = None,
) -> None:
    """Time a whole model's prefill and decoding against transformers' own cache."""
    from tq_eval.bench.generate import bench_generate
    from tq_eval.results.export import write_json

    rows = bench_generate(model, preset or ["tq4"], context or [256, 8192])
    write_json(json, "bench generate", {"model": model, "results": rows})


@app.command()
def search(
    text: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True, dir_okay=False, help="UTF-8 files.", show_default="Python's manual"
        ),
    ] = None,
    sentences: Annotated[
        int, typer.Option(min=400, max=1 << 20, help="Embed at most this many sentences.")
    ] = 12000,
    json: options.Json = None,
) -> None:
    """Compare nearest-neighbour search with faiss, on all-MiniLM-L6-v2 embeddings."""
    require("faiss", "search")
    paths = text or []
    options.refuse_overwrite(json, *paths)

    from tq_eval.bench.search import bench_search
    from tq_eval.results.export import write_json

    write_json(json, "bench search", {"results": bench_search(paths, sentences)})
