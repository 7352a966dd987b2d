import contextlib
import re
from typing import Annotated

import typer

from tq_eval.commands import options
from tq_eval.errors import UserError
from tq_eval.files import write_json

_DEFAULT_CONTEXT = 32768
_RUNTIME_SHARE = 0.1


def _size(text: str) -> int:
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
    """How many tokens fit with bf16, FP8 and each preset. Needs only the model's config."""
    total, kept = _size(memory), None if reserved is None else _size(reserved)
    asked = None if context is None else options.token_count(context)

    from tq_cache import PRESETS, UsageError
    from tq_eval.inputs import context_limit, load_config
    from tq_eval.planning.capacity import UNCOMPRESSED, Planner
    from tq_eval.planning.quantization import UnknownSizeError
    from tq_eval.planning.shapes import cache_shapes
    from tq_eval.planning.weights import weight_bytes
    from tq_eval.terminal import Table, note, show

    config = load_config(model)
    limit = context_limit(config, "vllm")
    if (tokens := asked or min(_DEFAULT_CONTEXT, limit)) > limit:
        raise UserError(f"--context {tokens} is past the model's limit of {limit} tokens")
    planner = Planner(cache_shapes(config, tensor_parallel_size), max_num_batched_tokens)
    if kept is None:
        kept = weight_bytes(config, tensor_parallel_size) + int(_RUNTIME_SHARE * total)
    elif tensor_parallel_size > 1:
        # The size is not needed, but a split that cuts through quantized groups is still refused.
        with contextlib.suppress(UnknownSizeError):
            weight_bytes(config, tensor_parallel_size)
    if kept >= total:
        raise UserError(
            f"of {_gib(total)}, {_gib(kept)} is reserved, which leaves no KV cache; "
            "raise --memory or --tensor-parallel-size"
        )
    rows = []
    for cache in *UNCOMPRESSED, *PRESETS:
        try:
            rows.append(planner.row(cache, total - kept, tokens, limit))
        except UsageError as error:
            note(f"No {cache}: {error}")
    cells = [
        [
            row.cache,
            f"{row.bytes_per_token:,}",
            f"{row.longest_context:,}" + "*" * (row.longest_context == limit),
            f"{row.sequences:,.1f}",
            f"{row.sequences / rows[0].sequences:.2f}x",
        ]
        for row in rows
    ]
    title = f"{model}: {_gib(total - kept)} of KV cache, after {_gib(kept)} reserved"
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
    show([Table(title, headings, cells, caption)])
    figures = [row._asdict() for row in rows]
    write_json(
        json, {"model": model, "cache_bytes": total - kept, "context": tokens, "caches": figures}
    )
