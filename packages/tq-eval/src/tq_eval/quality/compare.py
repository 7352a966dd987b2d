"""`tq compare` runs one text through each cache, on `tq eval`'s transformers engine."""

import functools
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tq_cache import get_preset
from tq_eval.cache_names import EXACT, FP8, cache_label
from tq_eval.caches import held_bytes
from tq_eval.engines.hf import StepCallback, TransformersEngine
from tq_eval.errors import UserError
from tq_eval.inputs import context_limit, load_model, read_text
from tq_eval.quality.divergence import divergences
from tq_eval.report.terminal import Table, format_optional, print_line, print_tables, progress_bars

SCORED_TOKENS = 128
GENERATED_TOKENS = 24


@dataclass(frozen=True)
class CacheOutcome:
    nbytes: int
    logits: torch.Tensor
    tokens_per_second: float
    continuation: list[int]


def run_cache(engine: TransformersEngine, ids: list[int], on_step: StepCallback) -> CacheOutcome:
    """Decodes the text's last tokens one at a time, and then generates a continuation."""
    decoded = engine.force_decode(ids[:-SCORED_TOKENS], ids[-SCORED_TOKENS:], on_step)
    nbytes = held_bytes(decoded.decoder.cache)
    continuation = list(decoded.decoder.generate(GENERATED_TOKENS))
    tokens_per_second = 1 / statistics.median(decoded.step_seconds)
    return CacheOutcome(nbytes, decoded.logits, tokens_per_second, continuation)


def compare_caches(
    model_name: str, path: Path | None, presets: list[str], tokens: int
) -> dict[str, Any]:
    """Prints the comparison, and returns its figures for `--json`."""
    for preset in presets:
        get_preset(preset)
    text = read_text(path, tokens)
    model, tokenizer = load_model(model_name)
    if tokens > (limit := context_limit(model.config) - GENERATED_TOKENS):
        raise UserError(f"--tokens can be at most {limit} for this model")
    ids = tokenizer.encode(text, truncation=True, max_length=tokens)
    if len(ids) < 2 * SCORED_TOKENS:
        raise UserError(f"the text has {len(ids)} tokens; at least {2 * SCORED_TOKENS} are needed")

    outcomes = {}
    with progress_bars() as progress:
        bar = progress.add_task("Calibrating (once per model)", total=1)
        caches = dict.fromkeys([EXACT, FP8, *presets])
        engines = {name: TransformersEngine(model, tokenizer, name) for name in caches}
        progress.advance(bar)
        for name, engine in engines.items():
            bar = progress.add_task(name, total=len(ids))
            outcomes[name] = run_cache(engine, ids, functools.partial(progress.advance, bar))

    dtype = str(model.dtype).removeprefix("torch.")
    exact = outcomes[EXACT]
    rows = [_figures(name, outcome, exact, model, tokenizer) for name, outcome in outcomes.items()]
    print_tables([_table(f"{model_name}, {dtype} on {model.device}, {len(ids):,} tokens", rows)])
    print_line(f"After {tokenizer.decode(ids[-12:])!r}:")
    for name, row in zip(outcomes, rows, strict=True):
        print_line(f"{name:>9}  {row['continuation']!r}")
    return {"model": model_name, "dtype": dtype, "tokens": len(ids), "caches": rows}


def _figures(
    name: str, outcome: CacheOutcome, exact: CacheOutcome, model: Any, tokenizer: Any
) -> dict[str, Any]:
    kl, agreement = divergences(exact.logits, outcome.logits)
    return {
        "cache": cache_label(name, "transformers"),
        "bytes": outcome.nbytes,
        "bits": 8 * model.dtype.itemsize * outcome.nbytes / exact.nbytes,
        "kl": kl.mean().item(),
        "top1": agreement.mean().item(),
        # The speed of simulated FP8 says nothing about that of a real FP8 cache.
        "tokens_per_second": None if name == FP8 else outcome.tokens_per_second,
        "continuation": tokenizer.decode(outcome.continuation),
    }


def _table(title: str, rows: list[dict[str, Any]]) -> Table:
    cells = [
        [
            row["cache"],
            f"{row['bytes']:,}",
            f"{row['bits']:.2f}",
            f"{row['kl']:.5f}",
            f"{row['top1']:.1%}",
            format_optional(row["tokens_per_second"], ".1f"),
        ]
        for row in rows
    ]
    return Table(
        title,
        ["cache", "bytes", "bits/element", "KL", "top-1", "decode tokens/s"],
        cells,
        f"KL and top-1 compare the last {SCORED_TOKENS} predictions with the exact cache's.",
    )
