import functools
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tq_eval.cli import options
from tq_eval.cli.options import EngineName
from tq_eval.errors import UserError
from tq_eval.files import parse_json


class ModelDtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


@dataclass(frozen=True, kw_only=True)
class EvalArguments:
    """Measure fidelity, needles, RULER and LongBench beside the exact cache and FP8."""

    model: options.Model = options.DEFAULT_MODEL
    preset: options.Presets = None
    task: Annotated[
        list[str] | None,
        typer.Option(
            help="text, recall, needle, ruler, ruler_generated, longbench, or one task of those "
            "suites by lm-eval's name. May be given more than once.",
            show_default="text, recall",
        ),
    ] = None
    length: Annotated[
        list[str] | None,
        typer.Option(
            help="In tokens: 4096, 200k, or max for the model's limit. May be repeated.",
            show_default="by task",
        ),
    ] = None
    samples: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10_000,
            help="Passages, haystacks or questions for each task and length.",
            show_default="2; 50 for RULER and LongBench",
        ),
    ] = None
    text: options.Text = None
    engine: Annotated[EngineName, typer.Option(help="What runs the model.")] = (
        EngineName.transformers
    )
    dtype: Annotated[
        ModelDtype | None,
        typer.Option(
            help="The dtype of the weights and the exact cache.", show_default="float32 on a CPU"
        ),
    ] = None
    engine_args: Annotated[str, typer.Option(help="JSON keywords for vLLM's LLM.")] = "{}"
    scored: Annotated[
        int, typer.Option(min=32, max=4096, help="Predictions scored in each passage.")
    ] = 128
    needles: Annotated[
        int, typer.Option(min=1, help="Needles to hide in each haystack and ask for.")
    ] = 5
    distractors: Annotated[
        int, typer.Option(min=0, help="Extra needles that are never asked for.")
    ] = 5
    data: Annotated[
        Path | None,
        typer.Option(
            exists=True, file_okay=False, help="RULER's and LongBench's files, instead of the hub."
        ),
    ] = None
    essays: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A UTF-8 file to replace RULER's essays."),
    ] = None
    chat: Annotated[bool, typer.Option(help="Ask questions through the chat template.")] = True
    seed: Annotated[int, typer.Option(help="The seed of the generated samples.")] = 0
    output: options.Output = None
    json: options.Json = None


# typer reads the command's options and its help from the class that this function wraps.
@functools.wraps(EvalArguments, updated=())
def evaluate(**given: Any) -> None:
    args = EvalArguments(**given)
    options.refuse_overwrite(args.json, args.output, args.text, args.essays)
    lengths = [None if each == "max" else options.token_count(each) for each in args.length or []]
    if not isinstance(arguments := parse_json(args.engine_args, "--engine-args"), dict):
        raise UserError('--engine-args must be an object, such as {"tensor_parallel_size": 2}')

    from tq_eval.quality.evaluate import EvalOptions, run_evaluation
    from tq_eval.report.tables import result_tables
    from tq_eval.report.terminal import print_tables
    from tq_eval.results.export import write_json
    from tq_eval.results.summary import as_json

    eval_options = EvalOptions(
        model=args.model,
        engine=args.engine.value,
        dtype=args.dtype.value if args.dtype else None,
        engine_arguments=arguments,
        presets=args.preset or ["tq4"],
        tasks=args.task or ["text", "recall"],
        lengths=lengths,
        samples=args.samples,
        text=args.text,
        essays=args.essays,
        data=args.data,
        task_settings={
            "scored": args.scored,
            "needles": args.needles,
            "distractors": args.distractors,
            "chat": args.chat,
            "seed": args.seed,
        },
    )
    results, complete = run_evaluation(eval_options, args.output)
    print_tables(result_tables(results))
    write_json(args.json, "eval", as_json(results), engine=args.engine.value)
    if not complete:
        raise typer.Exit(1)
