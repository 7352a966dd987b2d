"""A result file's samples as means with intervals, each paired with the exact cache's."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from tq_eval import intervals
from tq_eval.intervals import Estimate
from tq_eval.names import EXACT, simulated
from tq_eval.results import Load, Results, Run, Sample

_Pairs = list[tuple[Sample, Sample]]
"""A cache's samples, each with the exact cache's."""


@dataclass(frozen=True)
class Fidelity:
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
class Score:
    """A `length` of `None` pools all lengths."""

    task: str
    length: int | None
    cache: str
    samples: int
    score: Estimate
    change: Estimate
    same_answer: Estimate


def _paired(results: Results, metric: str) -> dict[tuple[str, int], dict[str, _Pairs]]:
    samples = {s.key: s for s in results.of(Sample) if metric in s.values}
    groups: dict[tuple[str, int], dict[str, _Pairs]] = defaultdict(lambda: defaultdict(list))
    for (cache, task, length, name), sample in samples.items():
        if exact := samples.get((EXACT, task, length, name)):
            groups[task, length][cache].append((sample, exact))
    tasks = list(dict.fromkeys(task for task, _ in groups))
    return dict(sorted(groups.items(), key=lambda item: (tasks.index(item[0][0]), item[0][1])))


def _values(pairs: _Pairs, metric: Any) -> list[float]:
    return [x for sample, _ in pairs for x in sample.values[metric]]


def _differences(pairs: _Pairs, metric: Any) -> list[float]:
    return [
        x - y for a, b in pairs for x, y in zip(a.values[metric], b.values[metric], strict=True)
    ]


def fidelity(results: Results) -> Iterator[Fidelity]:
    for (task, length), caches in _paired(results, "kl").items():
        for cache, pairs in caches.items():
            yield Fidelity(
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


def scores(results: Results) -> Iterator[Score]:
    """Each task at each length; then each suite's samples pooled, by length and over all."""
    groups = _paired(results, "score")
    pools: dict[tuple[str, int | None], list[dict[str, _Pairs]]] = defaultdict(list)
    for (task, length), caches in groups.items():
        pools[task, length].append(caches)
    for (task, length), caches in sorted(groups.items(), key=lambda item: item[0][1]):
        if _suite(task) != task:
            pools[_suite(task), length].append(caches)
    for (task, _), caches in groups.items():
        pools[_suite(task), None].append(caches)
    seen = []
    for (name, pooled_length), parts in pools.items():
        if (members := set(map(id, parts))) in seen:
            continue
        seen.append(members)
        for cache in dict.fromkeys(cache for part in parts for cache in part):
            pairs = [pair for part in parts for pair in part.get(cache, [])]
            mean = intervals.score(_values(pairs, "score"))
            change = intervals.score_change(_differences(pairs, "score"))
            same = intervals.score([sample.answer == exact.answer for sample, exact in pairs])
            yield Score(name, pooled_length, cache, len(pairs), mean, change, same)


def needle_grid(results: Results) -> dict[str, dict[tuple[int, float], float]]:
    """For each cache, the share found at each length and depth."""
    found: dict[str, dict[tuple[int, float], list[float]]] = defaultdict(lambda: defaultdict(list))
    for sample in results.of(Sample):
        if sample.depth is not None:
            found[sample.cache][sample.length, sample.depth] += sample.values["score"]
    return {cache: {cell: fmean(xs) for cell, xs in grid.items()} for cache, grid in found.items()}


def changed_answers(results: Results) -> _Pairs:
    """The samples whose score differs from the exact cache's, the worst loss first."""
    groups = _paired(results, "score").values()
    pairs = [pair for caches in groups for own in caches.values() for pair in own]
    changed = [pair for pair in pairs if any(_differences([pair], "score"))]
    return sorted(changed, key=lambda pair: _differences([pair], "score"))


def loads(results: Results) -> list[Load]:
    """A case that was tried again counts once, with its latest outcome."""
    latest = {(load.cache, load.context): load for load in results.of(Load)}
    return sorted(latest.values(), key=lambda load: load.context)


def as_json(results: Results) -> dict[str, Any]:
    def plain(row: Fidelity | Score) -> dict[str, Any]:
        return {k: v._asdict() if isinstance(v, Estimate) else v for k, v in asdict(row).items()}

    return {
        **results.header.model_dump(exclude={"format", "version"}),
        "simulated": simulated(results.header.engine),
        "runs": [run.model_dump(exclude={"kind"}) for run in results.of(Run)],
        "fidelity": [plain(row) for row in fidelity(results)],
        "scores": [plain(row) for row in scores(results)],
        "loads": [load.model_dump(exclude={"kind"}) for load in loads(results)],
    }
