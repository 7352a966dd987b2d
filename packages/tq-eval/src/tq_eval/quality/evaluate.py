"""`tq eval`: every task through every cache, into a result file."""

import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tq_cache import get_preset
from tq_eval.engines import Engine, Setup, starter
from tq_eval.errors import UserError, is_user_error
from tq_eval.files import digest
from tq_eval.inputs import (
    context_limit,
    default_dtype,
    load_config,
    load_tokenizer,
    read_text,
    revision,
)
from tq_eval.names import EXACT, FP8
from tq_eval.provenance import this_run
from tq_eval.results import Header, Results, Sample, resume
from tq_eval.tasks import Job, Material, make_jobs
from tq_eval.terminal import note, progress_bars, working

_LEAST_ROOM = 8192
"""The vLLM plugin refuses a `max_model_len` so short that compression would save nothing."""


@dataclass(frozen=True)
class Request:
    """The command's options. A length of `None` is the model's limit."""

    model: str
    engine: str
    dtype: str | None
    engine_arguments: dict[str, Any]
    presets: list[str]
    tasks: list[str]
    lengths: list[int | None]
    samples: int | None
    text: Path | None
    essays: Path | None
    data: Path | None
    sampling: dict[str, Any]
    """The fields of `Material` that are plain settings."""


def evaluate(request: Request, output: Path | None) -> tuple[Results, bool]:
    """Runs what the file does not hold yet. Also tells whether every cache finished."""
    caches = list(dict.fromkeys([EXACT, FP8, *request.presets]))
    for preset in caches[2:]:
        get_preset(preset)
    text, essays = read_text(request.text), read_text(request.essays) if request.essays else None
    limit = context_limit(load_config(request.model), request.engine)
    limit = request.engine_arguments.get("max_model_len", limit)
    if type(limit) is not int:
        raise UserError(f"max_model_len must be a number of tokens, not {limit!r}")
    setup = Setup(
        request.model,
        request.engine,
        request.dtype or default_dtype(),
        limit,
        request.engine_arguments,
    )
    settings = {
        "revision": revision(request.model),
        "tq-cache": version("tq-cache"),
        "dtype": setup.dtype,
        "engine arguments": setup.arguments,
        "text": digest(text),
        "essays": essays and digest(essays),
        **request.sampling,
    }
    header = Header(model=request.model, engine=request.engine, settings=settings)
    with tempfile.TemporaryDirectory() as scratch:
        material = Material(
            load_tokenizer(request.model),
            limit,
            text,
            Path(scratch),
            essays=essays,
            data=request.data,
            **request.sampling,
        )
        lengths = [limit if length is None else length for length in request.lengths]
        with working("Making samples"):
            jobs = make_jobs(request.tasks, material, lengths, request.samples)
        longest = max(min(limit, _LEAST_ROOM), *(job.max_tokens for job in jobs))
        setup = replace(setup, max_tokens=longest)
        with resume(output, header) as results:
            note(f"Results go to {results.path}. The same command resumes from there.")
            return results, _run(setup, caches, jobs, results)


def _run(setup: Setup, caches: list[str], jobs: list[Job], results: Results) -> bool:
    done = {sample.key for sample in results.of(Sample)}

    def missing(cache: str, job: Job) -> list[int]:
        rivals = caches if cache == EXACT and job.needs_exact else [cache]
        return [
            index
            for index, name in enumerate(job.ids)
            if any((rival, job.task, job.length, name) not in done for rival in rivals)
        ]

    work = {c: own for c in caches if (own := [(j, todo) for j in jobs if (todo := missing(c, j))])}
    if work:
        results.add(this_run(setup.engine))
    start, complete = starter(setup), True
    for cache, own in work.items():
        if cache not in (EXACT, FP8):
            note(f"Starting {cache}. A model's first start calibrates it.")
        try:
            # The bar comes second: engines draw their own while they load.
            with start(cache) as engine, progress_bars() as progress:
                bar = progress.add_task(cache, total=sum(len(todo) for _, todo in own))
                for sample in _samples(engine, cache, own):
                    if sample.key not in done:
                        results.add(sample)
                        done.add(sample.key)
                    progress.advance(bar)
        except (RuntimeError, ValueError) as error:
            if cache == EXACT:
                if not is_user_error(error):
                    raise
                raise UserError(f"the exact cache failed: {error}") from error
            cause = str(error) if is_user_error(error) else traceback.format_exc()
            note(f"Error: {cache} failed: {cause}")
            complete = False
    return complete


def _samples(engine: Engine, cache: str, work: list[tuple[Job, list[int]]]) -> Iterator[Sample]:
    for job, indices in work:
        for index, outcome in zip(indices, job.run(engine, indices), strict=True):
            yield Sample(
                cache=cache, task=job.task, length=job.length, id=job.ids[index], **outcome
            )
