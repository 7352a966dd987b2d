from typing import Annotated

import typer

from tq_eval.commands import options
from tq_eval.files import write_json
from tq_eval.names import BUILT_IN, EXACT, FP8


def serve(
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
            show_default=BUILT_IN,
        ),
    ] = None,
    context: Annotated[
        list[str] | None,
        typer.Option(
            help="Tokens in a prompt. May be given more than once.", show_default="1k, 4k"
        ),
    ] = None,
    output_tokens: Annotated[int, typer.Option(min=2, help="Generated for each request.")] = 128,
    requests: Annotated[int, typer.Option(min=1, max=100_000, help="For each context.")] = 64,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, help="Requests at once.")] = 32,
    timeout: Annotated[
        int, typer.Option(min=1, help="Seconds that a start-up, or one load, may take.")
    ] = 900,
    output: options.Output = None,
    json: options.Json = None,
) -> None:
    """vllm serve with the exact cache, FP8, vLLM's TurboQuant and ours, under the same load."""
    options.distinct(json, output)
    contexts = sorted(set(map(options.token_count, context or ["1k", "4k"])))

    from tq_cache import get_preset
    from tq_eval.bench.serve import Workload, bench_serve
    from tq_eval.summary import as_json, loads
    from tq_eval.tables import tables
    from tq_eval.terminal import show

    ours = [get_preset(name).name for name in preset or ["tq4"]]
    caches = list(dict.fromkeys([EXACT, FP8, *(rival or [BUILT_IN]), *ours]))
    workload = Workload(model, contexts, output_tokens, requests, concurrency, flags or [])
    results = bench_serve(workload, caches, timeout, output)
    show(tables(results))
    write_json(json, as_json(results))
    if any(load.status != "ok" for load in loads(results) if load.cache in caches):
        raise typer.Exit(1)
