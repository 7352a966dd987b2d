from typing import Annotated

import typer

from tq_eval.cli import options


def compare(
    model: options.Model = options.DEFAULT_MODEL,
    text: options.Text = None,
    preset: options.Presets = None,
    tokens: Annotated[
        int, typer.Option(min=256, max=1 << 22, help="How much of the text to use.")
    ] = 2048,
    json: options.Json = None,
) -> None:
    """Compare the exact cache, FP8 and TurboQuant in size, fidelity and speed."""
    options.refuse_overwrite(json, text)

    from tq_eval.quality.compare import compare_caches
    from tq_eval.results.export import write_json

    write_json(json, "compare", compare_caches(model, text, preset or ["tq4"], tokens))
