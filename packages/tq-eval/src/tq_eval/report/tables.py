"""Lays out a result file's summary as tables."""

import itertools
from collections.abc import Iterator

from tq_eval.cache_names import EXACT, cache_label
from tq_eval.report.terminal import MISSING, Table, format_optional
from tq_eval.results import summary
from tq_eval.results.file import ResultFile
from tq_eval.results.intervals import Estimate


def result_tables(results: ResultFile) -> list[Table]:
    return [*_fidelity_tables(results), *_score_tables(results), *_serving_tables(results)]


def _estimate_cell(estimate: Estimate, spec: str, unit: str = "", scale: float = 1) -> str:
    mean, low, high = (format(x * scale, spec) for x in estimate)
    return f"{mean}{unit}\n{low} to {high}"


def _cache_cell(cache: str, results: ResultFile) -> str:
    return cache_label(cache, results.header.engine).replace(" ", "\n")


def _fidelity_tables(results: ResultFile) -> Iterator[Table]:
    headings = ["cache", "bits", "KL", "top-1", "perplexity", "against exact"]
    for (task, length), group in itertools.groupby(
        summary.fidelity(results), lambda row: (row.task, row.length)
    ):
        rows, counts = [], set()
        for row in group:
            if row.cache == EXACT:
                kl = top1 = change = MISSING
            else:
                kl = _estimate_cell(row.kl, ".2g")
                top1 = _estimate_cell(row.top1, ".1f", "%", 100)
                relative_change = Estimate(*(ratio - 1 for ratio in row.perplexity_ratio))
                change = _estimate_cell(relative_change, "+.1f", "%", 100)
            name = _cache_cell(row.cache, results)
            rows.append([name, f"{row.bits:.2f}", kl, top1, f"{row.perplexity.mean:.4g}", change])
            counts.add(row.tokens)
        caption = (
            f"{_count_range(counts)} predictions for each cache, with 95% intervals. "
            "Bits are per element, with all overhead."
        )
        yield Table(f"Fidelity: {task}, {length:,} tokens", headings, rows, caption)


def _count_range(counts: set[int]) -> str:
    low, high = min(counts), max(counts)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _score_tables(results: ResultFile) -> Iterator[Table]:
    rows = []
    for row in summary.scores(results):
        score = _estimate_cell(row.score, ".0f", scale=100)
        if row.cache == EXACT:
            length = f"{row.length:,} tokens" if row.length else "all lengths"
            rows.append([f"{row.task}\n{length}", EXACT, str(row.samples), score, MISSING, MISSING])
        else:
            change = _estimate_cell(row.change, "+.0f", scale=100)
            same = _estimate_cell(row.same_answer, ".0f", scale=100)
            name = _cache_cell(row.cache, results)
            rows.append(["", name, str(row.samples), score, change, same])
    if rows:
        caption = (
            "Out of 100, with 95% intervals. A change is against the exact cache, paired by "
            "sample; where its interval spans zero, these samples do not tell the two apart."
        )
        yield Table(
            "Scores", ["task", "cache", "n", "score", "change", "same answer"], rows, caption
        )


def _serving_tables(results: ResultFile) -> Iterator[Table]:
    headings = ["cache", "capacity, tokens", "first token, ms", "per token, ms", "output tokens/s"]
    for context, group in itertools.groupby(summary.serving(results), lambda case: case.context):
        cases = list(group)
        on_gpu = any(case.peak_gpu_bytes for case in cases)
        rows, caption_lines = [], ["Times are medians."]
        for case in cases:
            peak_bytes = case.peak_gpu_bytes if on_gpu else case.peak_host_bytes
            rows.append(
                [
                    case.cache if case.status == "ok" else f"{case.cache}\n{case.status}",
                    format_optional(case.capacity_tokens, ","),
                    format_optional(case.first_token_ms, ",.0f"),
                    format_optional(case.per_token_ms, ",.1f"),
                    format_optional(case.output_tokens_per_second, ",.1f"),
                    MISSING if peak_bytes is None else f"{peak_bytes / 2**30:.2f}",
                ]
            )
            if case.cause:
                caption_lines.append(f"{case.cache} {case.status}: {case.cause}")
        memory_heading = "peak GPU GiB" if on_gpu else "peak host GiB"
        title = f"Serving: prompts of {context:,} tokens"
        yield Table(title, [*headings, memory_heading], rows, "\n".join(caption_lines))
