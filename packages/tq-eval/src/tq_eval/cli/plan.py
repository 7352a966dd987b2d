import contextlib
import re
from typing import Annotated

import typer

from tq_eval.cli import options
from tq_eval.errors import UserError

_DEFAULT_CONTEXT = 32768
_RUNTIME_SHARE = 0.1
"""This share of the memory is set aside for everything but the weights and the KV cache."""


def _parse_size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    # pydantic reads only the start of a text, and so would take 1,5GiB for one byte.
    if re.fullmatch(r"\s*\d*\.?\d+\s*[A-Za-z]*\s*", text):
        with contextlib.suppress(ValidationError):
            return TypeAdapter(ByteSize).validate_python(text)
    raise typer.BadParameter(f"{text!r} is not a size, such as 24GiB or 1.5GiB")


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"


def plan(
    model: options.ModelArgument,
    memory: Annotated[str, typer.Option(help="One GPU's memory, such as 24GiB.")],
    reserved: Annotated[
        str | None,
        typer.Option(
            help="How much of it is not for the KV cache.",
            show_default="the weights, estimated, and a tenth of the memory",
        ),
    ] = None,
    context: Annotated[
        str | None,
        typer.Option(help="Tokens in each sequence.", show_default="32k, or the model's limit"),
    ] = None,
    tensor_parallel_size: Annotated[int, typer.Option(min=1, help="As in vLLM.")] = 1,
    max_num_batched_tokens: Annotated[int, typer.Option(min=1, help="As in vLLM.")] = 8192,
    json: options.Json = None,
) -> None:
    """Calculate from a model's config how many tokens fit with bf16, FP8 and each preset."""
    total_bytes = _parse_size(memory)
    reserved_bytes = None if reserved is None else _parse_size(reserved)
    asked_tokens = None if context is None else options.token_count(context)

    from tq_cache import PRESETS, UsageError
    from tq_eval.inputs import context_limit, load_config
    from tq_eval.plan.capacity import UNCOMPRESSED, Planner
    from tq_eval.plan.quantization import UnknownSizeError
    from tq_eval.plan.shapes import cache_shapes
    from tq_eval.plan.weights import weight_bytes
    from tq_eval.report.terminal import Table, note, print_tables
    from tq_eval.results.export import write_json

    config = load_config(model)
    limit = context_limit(config, "vllm")
    tokens = asked_tokens or min(_DEFAULT_CONTEXT, limit)
    if tokens > limit:
        raise UserError(f"--context {tokens} is past the model's limit of {limit} tokens")
    planner = Planner(cache_shapes(config, tensor_parallel_size), max_num_batched_tokens)
    if reserved_bytes is None:
        runtime_bytes = int(_RUNTIME_SHARE * total_bytes)
        reserved_bytes = weight_bytes(config, tensor_parallel_size) + runtime_bytes
    elif tensor_parallel_size > 1:
        # The size is not needed, but a split that cuts through quantized groups is still refused.
        with contextlib.suppress(UnknownSizeError):
            weight_bytes(config, tensor_parallel_size)
    cache_bytes = total_bytes - reserved_bytes
    if cache_bytes <= 0:
        raise UserError(
            f"of {_gib(total_bytes)}, {_gib(reserved_bytes)} is reserved, which leaves no KV "
            "cache; raise --memory or --tensor-parallel-size"
        )
    rows = []
    for cache in [*UNCOMPRESSED, *PRESETS]:
        try:
            rows.append(planner.row(cache, cache_bytes, tokens, limit))
        except UsageError as error:
            note(f"No {cache}: {error}")
    cells = [
        [
            row.cache,
            f"{row.bytes_per_token:,}",
            f"{limit:,}*" if row.longest_context == limit else f"{row.longest_context:,}",
            f"{row.sequences:,.1f}",
            f"{row.sequences / rows[0].sequences:.2f}x",
        ]
        for row in rows
    ]
    title = f"{model}: {_gib(cache_bytes)} of KV cache, after {_gib(reserved_bytes)} reserved"
    headings = [
        "Cache",
        "Bytes a token",
        "Longest context",
        f"Sequences of {tokens:,}",
        "Against bf16",
    ]
    caption = (
        "Calculated, for each GPU. Contexts and sequences count exact tokens, sliding windows and "
        "recurrent state. * is the model's limit."
    )
    print_tables([Table(title, headings, cells, caption)])
    figures = {
        "model": model,
        "cache_bytes": cache_bytes,
        "context": tokens,
        "caches": [row._asdict() for row in rows],
    }
    write_json(json, "plan", figures)
