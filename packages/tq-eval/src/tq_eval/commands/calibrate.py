from pathlib import Path
from typing import Annotated

import typer

from tq_eval.commands import options
from tq_eval.commands.options import EngineName
from tq_eval.requirements import require_vllm


def calibrate(
    model: options.ModelArgument,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", dir_okay=False, callback=options.writable, help="The profile."
        ),
    ],
    flags: Annotated[
        list[str] | None, typer.Argument(help="After --, the flags that vllm serve will be given.")
    ] = None,
    engine: Annotated[
        EngineName, typer.Option(help="Where the profile will be used.")
    ] = EngineName.vllm,
    dtype: Annotated[str, typer.Option(help="The dtype that the model will run in.")] = "auto",
) -> None:
    """Save a model's profile, for hosts that cannot keep one of their own."""
    if engine is EngineName.vllm:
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
