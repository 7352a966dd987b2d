from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tq_eval.commands import options
from tq_eval.requirements import require_vllm


class Engine(StrEnum):
    VLLM = "vllm"
    TRANSFORMERS = "transformers"


def calibrate(
    model: Annotated[str, typer.Argument(help="A Hugging Face model or a folder.")],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", dir_okay=False, callback=options.writable, help="The profile."
        ),
    ],
    flags: Annotated[
        list[str] | None, typer.Argument(help="After --, the flags that vllm serve will be given.")
    ] = None,
    engine: Annotated[Engine, typer.Option(help="Where the profile will be used.")] = Engine.VLLM,
    dtype: Annotated[str, typer.Option(help="The dtype that the model will run in.")] = "auto",
) -> None:
    """Save a model's profile, for hosts that cannot keep one of their own."""
    if engine is Engine.VLLM:
        require_vllm()
        from tq_vllm.offline import save_profile

        save_profile(model, [f"--dtype={dtype}", *(flags or [])], output)
    elif flags:
        raise ValueError("flags after -- are for vLLM; remove them, or use --engine vllm")
    else:
        from tq_cache.hf import TurboQuantCache
        from tq_eval.inputs import load_model

        TurboQuantCache(load_model(model, dtype)[0]).profile.save(output)
    typer.echo(f"Saved {output}")
