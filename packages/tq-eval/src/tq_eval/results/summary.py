"""Summarizes a result file as means with intervals, pairing each cache with the exact one."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from tq_eval.cache_names import EXACT, simulated_caches
from tq_eval.results import intervals
from tq_eval.results.file import Metric, ResultFile, ScoredSample, ServingResult
from tq_eval.results.intervals import Estimate
from tq_eval.results.provenance import Provenance

_Pairs = list[tuple[ScoredSample, ScoredSample]]
"""Each pair holds a cache's result and the exact cache's result on the same sample."""


@dataclass(frozen=True)
class FidelitySummary:
    task: str
    length: int
    cache: str
    tokens: int
    bits: float
    kl: Estimate
    top1: Estimate
    perplexity: Estimate
    perplexity_ratio: Estimate


@dataclass(frozen=True)
class ScoreSummary:
    """Summarizes a task or a suite for one cache. A `length` of `None` pools all lengths."""

    task: str
    length: int | None
    cache: str
    samples: int
    score: Estimate
    change: Estimate
    same_answer: Estimate


def _paired(results: ResultFile, metric: Metric) -> dict[tuple[str, int], dict[str, _Pairs]]:
    """Groups the samples that have `metric` by task and length, and then by cache."""
    samples = {s.key: s for s in results.of(ScoredSample) if metric in s.values}
    groups: dict[tuple[str, int], dict[str, _Pairs]] = defaultdict(lambda: defaultdict(list))
    for (cache, task, length, name), sample in samples.items():
        if exact := samples.get((EXACT, task, length, name)):
            groups[task, length][cache].append((sample, exact))
    tasks = list(dict.fromkeys(task for task, _ in groups))
    return dict(sorted(groups.items(), key=lambda item: (tasks.index(item[0][0]), item[0][1])))


def _values(pairs: _Pairs, metric: Metric) -> list[float]:
    return [value for sample, _ in pairs for value in sample.values[metric]]


def _differences(pairs: _Pairs, metric: Metric) -> list[float]:
    return [
        value - reference
        for sample, exact in pairs
        for value, reference in zip(sample.values[metric], exact.values[metric], strict=True)
    ]


def fidelity(results: ResultFile) -> Iterator[FidelitySummary]:
    for (task, length), caches in _paired(results, "kl").items():
        for cache, pairs in caches.items():
            yield FidelitySummary(
                task,
                length,
                cache,
                tokens=len(_values(pairs, "kl")),
                bits=fmean(sample.bits or 0 for sample, _ in pairs),
                kl=intervals.per_token_skewed(_values(pairs, "kl")),
                top1=intervals.score(_values(pairs, "top1")),
                perplexity=intervals.per_token(_values(pairs, "nll")).exp(),
                perplexity_ratio=intervals.per_token(_differences(pairs, "nll")).exp(),
            )


def _suite(task: str) -> str:
    if task == "needle":
        return task
    return "LongBench" if task.startswith("longbench") else "RULER"


def _score_rows(
    groups: list[tuple[str, int]],
) -> dict[tuple[str, int | None], list[tuple[str, int]]]:
    """Maps each row's name and length to the (task, length) groups that the row pools."""
    rows: dict[tuple[str, int | None], list[tuple[str, int]]] = defaultdict(list)
    for task, length in groups:
        rows[task, length].append((task, length))
    for task, length in sorted(groups, key=lambda group: group[1]):
        if _suite(task) != task:
            rows[_suite(task), length].append((task, length))
    for task, length in groups:
        rows[_suite(task), None].append((task, length))
    return rows


def scores(results: ResultFile) -> Iterator[ScoreSummary]:
    """Yields each task at each length, then each suite at each length and over all lengths.

    A row that would pool the same samples as an earlier row is left out.
    """
    groups = _paired(results, "score")
    seen = []
    for (name, length), members in _score_rows(list(groups)).items():
        if set(members) in seen:
            continue
        seen.append(set(members))
        pooled: dict[str, _Pairs] = defaultdict(list)
        for member in members:
            for cache, pairs in groups[member].items():
                pooled[cache] += pairs
        for cache, pairs in pooled.items():
            mean = intervals.score(_values(pairs, "score"))
            change = intervals.score_change(_differences(pairs, "score"))
            same = intervals.score([sample.answer == exact.answer for sample, exact in pairs])
            yield ScoreSummary(name, length, cache, len(pairs), mean, change, same)


def needle_grid(results: ResultFile) -> dict[str, dict[tuple[int, float], float]]:
    """Returns, for each cache, the share of needles found at each length and depth."""
    found: dict[str, dict[tuple[int, float], list[float]]] = defaultdict(lambda: defaultdict(list))
    for sample in results.of(ScoredSample):
        if sample.depth is not None:
            found[sample.cache][sample.length, sample.depth] += sample.values["score"]
    return {cache: {cell: fmean(xs) for cell, xs in grid.items()} for cache, grid in found.items()}


def changed_answers(results: ResultFile) -> _Pairs:
    """Returns the samples whose score differs from the exact cache's, the worst loss first."""
    groups = _paired(results, "score").values()
    pairs = [pair for caches in groups for own in caches.values() for pair in own]
    changed = [pair for pair in pairs if any(_differences([pair], "score"))]
    return sorted(changed, key=lambda pair: _differences([pair], "score"))


def serving(results: ResultFile) -> list[ServingResult]:
    """Returns the latest outcome of each serving case, ordered by prompt length."""
    latest = {(case.cache, case.context): case for case in results.of(ServingResult)}
    return sorted(latest.values(), key=lambda case: case.context)


def as_json(results: ResultFile) -> dict[str, Any]:
    """Returns the figures that `--json` writes for a result file."""

    def plain(row: FidelitySummary | ScoreSummary) -> dict[str, Any]:
        return {k: v._asdict() if isinstance(v, Estimate) else v for k, v in asdict(row).items()}

    return {
        **results.header.model_dump(exclude={"format", "version"}),
        "simulated": simulated_caches(results.header.engine),
        "runs": [run.as_json() for run in results.of(Provenance)],
        "fidelity": [plain(row) for row in fidelity(results)],
        "scores": [plain(row) for row in scores(results)],
        "loads": [case.model_dump(exclude={"kind"}) for case in serving(results)],
    }
