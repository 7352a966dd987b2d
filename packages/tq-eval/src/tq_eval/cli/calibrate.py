from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tq_eval.cli import options
from tq_eval.cli.options import EngineName
from tq_eval.errors import UserError, require_vllm, starting_vllm


class Dtype(StrEnum):
    """vLLM's choices."""

    auto = "auto"
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"
    half = "half"
    float = "float"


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
    dtype: Annotated[Dtype, typer.Option(help="That the model will run in.")] = Dtype.auto,
    text: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="A UTF-8 sample of your own inputs, to calibrate on beside the bundled text.",
        ),
    ] = None,
) -> None:
    """Save a model's profile: for your own text, or for hosts that cannot keep one."""
    from tq_cache import Profile
    from tq_cache.capture.text import CalibrationText
    from tq_eval.inputs import load_model, read_text

    if output.is_file() and output.stat().st_size and not Profile.is_file(output):
        raise UserError(f"{output} is not a profile, and would be overwritten; choose another -o")
    # A text that cannot be used is refused before the model loads.
    own_text = CalibrationText.of(read_text(text)).own if text else None
    if engine is EngineName.vllm:
        require_vllm()
        from tq_vllm.capture.offline import save_profile

        flags = [f"--dtype={dtype.value}", *(flags or [])]
        with starting_vllm():
            save_profile(model, flags, output, own_text)
    elif flags:
        raise UserError("flags after -- are for vLLM; remove them, or use --engine vllm")
    else:
        from tq_cache.hf import TurboQuantCache

        TurboQuantCache(load_model(model, dtype.value)[0], text=own_text).profile.save(output)
    typer.echo(f"Saved {output}")
