"""`tq eval` runs every task with every cache, and appends the samples to a result file."""

import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tq_cache import get_preset
from tq_eval.cache_names import EXACT, FP8
from tq_eval.engines.base import EngineSetup, EvalEngine
from tq_eval.engines.start import engine_starter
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
from tq_eval.quality.tasks.job import EvalJob, TaskInputs
from tq_eval.quality.tasks.registry import make_jobs
from tq_eval.report.terminal import note, progress_bars, spinner
from tq_eval.results.file import ResultFile, ResultHeader, ScoredSample, resume
from tq_eval.results.provenance import current_provenance

_MIN_MODEL_LEN = 8192
"""The vLLM plugin refuses a `max_model_len` so short that compression would save nothing."""

_Pending = list[tuple[EvalJob, list[int]]]
"""Lists jobs, each with the indices of the samples that a cache has yet to run."""


@dataclass(frozen=True)
class EvalOptions:
    """Holds the command's options. A length of `None` stands for the model's limit."""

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
    task_settings: dict[str, Any]
    """These are passed to `TaskInputs`, and recorded in the result file's header."""


def run_evaluation(options: EvalOptions, output: Path | None) -> tuple[ResultFile, bool]:
    """Runs the samples that the file lacks. Returns the file, and whether every cache finished."""
    caches = list(dict.fromkeys([EXACT, FP8, *options.presets]))
    for cache in caches:
        if cache not in (EXACT, FP8):
            get_preset(cache)
    text = read_text(options.text)
    essays = read_text(options.essays) if options.essays else None
    limit = context_limit(load_config(options.model), options.engine)
    limit = options.engine_arguments.get("max_model_len", limit)
    if type(limit) is not int:
        raise UserError(f"max_model_len must be a number of tokens, not {limit!r}")
    dtype = options.dtype or default_dtype()
    setup = EngineSetup(options.model, options.engine, dtype, limit, options.engine_arguments)
    settings = {
        "revision": revision(options.model),
        "tq-cache": version("tq-cache"),
        "dtype": setup.dtype,
        "engine arguments": setup.arguments,
        "text": digest(text),
        "essays": essays and digest(essays),
        **options.task_settings,
    }
    header = ResultHeader(model=options.model, engine=options.engine, settings=settings)
    with tempfile.TemporaryDirectory() as scratch:
        inputs = TaskInputs(
            load_tokenizer(options.model),
            limit,
            text,
            Path(scratch),
            essays=essays,
            data=options.data,
            **options.task_settings,
        )
        lengths = [limit if length is None else length for length in options.lengths]
        with spinner("Making samples"):
            jobs = make_jobs(options.tasks, inputs, lengths, options.samples)
        longest_job = max((job.max_tokens for job in jobs), default=0)
        setup = replace(setup, max_tokens=max(longest_job, min(limit, _MIN_MODEL_LEN)))
        with resume(output, header) as results:
            note(f"Results go to {results.path}. The same command resumes from there.")
            return results, _run_caches(setup, caches, jobs, results)


def _pending_work(
    caches: list[str], jobs: list[EvalJob], finished: set[tuple[str, str, int, str]]
) -> dict[str, _Pending]:
    work: dict[str, _Pending] = {}
    for cache in caches:
        for job in jobs:
            # The reference predictions are not stored, so the exact cache runs a sample again
            # for as long as any cache lacks it.
            consumers = caches if cache == EXACT and job.needs_exact else [cache]
            indices = [
                index
                for index, sample_id in enumerate(job.ids)
                if any((c, job.task, job.length, sample_id) not in finished for c in consumers)
            ]
            if indices:
                work.setdefault(cache, []).append((job, indices))
    return work


def _run_caches(
    setup: EngineSetup, caches: list[str], jobs: list[EvalJob], results: ResultFile
) -> bool:
    """Returns whether every cache finished. Only a failure of the exact cache stops the rest."""
    finished = {sample.key for sample in results.of(ScoredSample)}
    work = _pending_work(caches, jobs, finished)
    if work:
        results.add(current_provenance(setup.engine))
    start_engine = engine_starter(setup)
    complete = True
    for cache, pending in work.items():
        if cache not in (EXACT, FP8):
            note(f"Starting {cache}. A model's first start calibrates it.")
        try:
            # The engine starts before the bar is shown, because it draws its own while it loads.
            with start_engine(cache) as engine, progress_bars() as progress:
                bar = progress.add_task(cache, total=sum(len(indices) for _, indices in pending))
                for sample in _run_jobs(engine, cache, pending):
                    if sample.key not in finished:
                        results.add(sample)
                        finished.add(sample.key)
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


def _run_jobs(engine: EvalEngine, cache: str, pending: _Pending) -> Iterator[ScoredSample]:
    for job, indices in pending:
        for index, outcome in zip(indices, job.run(engine, indices), strict=True):
            yield ScoredSample(
                cache=cache, task=job.task, length=job.length, id=job.ids[index], **outcome
            )
