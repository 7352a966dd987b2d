"""A result file's summary as tables."""

import itertools
from collections.abc import Iterator

from tq_eval import summary
from tq_eval.intervals import Estimate
from tq_eval.names import EXACT, label
from tq_eval.results import Results
from tq_eval.terminal import MISSING, Table, figure


def _cell(estimate: Estimate, style: str, unit: str = "", scale: float = 1) -> str:
    mean, low, high = (format(x * scale, style) for x in estimate)
    return f"{mean}{unit}\n{low} to {high}"


def _name(cache: str, results: Results) -> str:
    return label(cache, results.header.engine).replace(" ", "\n")


def _fidelity(results: Results) -> Iterator[Table]:
    headings = ["cache", "bits", "KL", "top-1", "perplexity", "against exact"]
    for (task, length), group in itertools.groupby(
        summary.fidelity(results), lambda row: (row.task, row.length)
    ):
        rows, counts = [], set()
        for row in group:
            change = Estimate(*(x - 1 for x in row.perplexity_ratio))
            kl, top1, against = (
                MISSING if row.cache == EXACT else cell
                for cell in (
                    _cell(row.kl, ".2g"),
                    _cell(row.top1, ".1f", "%", 100),
                    _cell(change, "+.1f", "%", 100),
                )
            )
            name = _name(row.cache, results)
            rows.append([name, f"{row.bits:.2f}", kl, top1, f"{row.perplexity.mean:.4g}", against])
            counts.add(row.tokens)
        caption = (
            f"{_count(counts)} predictions for each cache, with 95% intervals. "
            "Bits are per element, with all overhead."
        )
        yield Table(f"Fidelity: {task}, {length:,} tokens", headings, rows, caption)


def _count(counts: set[int]) -> str:
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))


def _scores(results: Results) -> Iterator[Table]:
    rows = []
    for row in summary.scores(results):
        task = f"{row.task}\n" + (f"{row.length:,} tokens" if row.length else "all lengths")
        score, change, same = (
            _cell(estimate, style, scale=100)
            for estimate, style in [
                (row.score, ".0f"),
                (row.change, "+.0f"),
                (row.same_answer, ".0f"),
            ]
        )
        if row.cache == EXACT:
            rows.append([task, EXACT, str(row.samples), score, MISSING, MISSING])
        else:
            rows.append(["", _name(row.cache, results), str(row.samples), score, change, same])
    if rows:
        caption = (
            "Out of 100, with 95% intervals. A change is against the exact cache, paired by "
            "sample; where its interval spans zero, these samples do not tell the two apart."
        )
        yield Table(
            "Scores", ["task", "cache", "n", "score", "change", "same answer"], rows, caption
        )


def _loads(results: Results) -> Iterator[Table]:
    headings = ["cache", "capacity, tokens", "first token, ms", "per token, ms", "output tokens/s"]
    for context, group in itertools.groupby(summary.loads(results), lambda load: load.context):
        rows, causes, loads = [], [], list(group)
        on_gpu = any(load.peak_gpu_bytes for load in loads)
        for load in loads:
            peak = load.peak_gpu_bytes if on_gpu else load.peak_host_bytes
            cells = (
                figure(load.capacity_tokens, ","),
                figure(load.first_token_ms, ",.0f"),
                figure(load.per_token_ms, ",.1f"),
                figure(load.output_tokens_per_second, ",.1f"),
                figure(peak and peak / 2**30, ".2f"),
            )
            rows.append([load.cache + ("" if load.status == "ok" else f"\n{load.status}"), *cells])
            if load.cause:
                causes.append(f"{load.cache} {load.status}: {load.cause}")
        memory = f"peak {'GPU' if on_gpu else 'host'} GiB"
        caption = "\n".join(["Times are medians.", *causes])
        yield Table(f"Serving: prompts of {context:,} tokens", [*headings, memory], rows, caption)


def tables(results: Results) -> list[Table]:
    return [*_fidelity(results), *_scores(results), *_loads(results)]
