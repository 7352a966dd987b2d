"""`tq compare`: the same text through each cache."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.text import Text

from tq_cache import get_preset
from tq_eval.caches import held_bytes, make_cache
from tq_eval.decoding import PREFILL_CHUNK, Decoder, divergences
from tq_eval.errors import UserError
from tq_eval.inputs import context_limit, load_model, read_text
from tq_eval.names import EXACT, FP8, label
from tq_eval.terminal import Table, figure, progress_bars, show

SCORED_TOKENS = 128
GENERATED_TOKENS = 24


@dataclass(frozen=True)
class Run:
    nbytes: int
    logits: torch.Tensor
    tokens_per_second: float
    continuation: list[int]


def run_cache(model: Any, cache: Any, ids: torch.Tensor, advance: Callable[[], None]) -> Run:
    """The last tokens are fed one at a time, so that every scored prediction reads the cache."""
    decoder, logits, seconds = Decoder(model, cache), [], []
    for chunk in ids[:-SCORED_TOKENS].split(PREFILL_CHUNK):
        decoder.feed(chunk)
        advance()
    for token in ids[-SCORED_TOKENS:].split(1):
        seconds.append(decoder.feed(token))
        logits.append(decoder.logits)
        advance()
    nbytes, continuation = held_bytes(cache), list(decoder.generate(GENERATED_TOKENS))
    return Run(nbytes, torch.stack(logits), 1 / statistics.median(seconds), continuation)


def compare_caches(
    model_name: str, path: Path | None, presets: list[str], tokens: int
) -> dict[str, Any]:
    for preset in presets:
        get_preset(preset)
    text = read_text(path, tokens)
    model, tokenizer = load_model(model_name)
    if tokens > (limit := context_limit(model.config) - GENERATED_TOKENS):
        raise UserError(f"--tokens can be at most {limit} for this model")
    ids = torch.tensor(tokenizer.encode(text, truncation=True, max_length=tokens))
    if len(ids) < 2 * SCORED_TOKENS:
        raise UserError(f"the text has {len(ids)} tokens; at least {2 * SCORED_TOKENS} are needed")

    runs = {}
    with progress_bars() as progress:
        task = progress.add_task("Calibrating (once per model)", total=1)
        caches = {name: make_cache(name, model, tokenizer) for name in [EXACT, FP8, *presets]}
        progress.advance(task)
        steps = len(ids[:-SCORED_TOKENS].split(PREFILL_CHUNK)) + SCORED_TOKENS
        for name in list(caches):
            advance = functools.partial(progress.advance, progress.add_task(name, total=steps))
            runs[name] = run_cache(model, caches.pop(name), ids, advance)

    dtype = str(model.dtype).removeprefix("torch.")
    rows = [_figures(name, run, runs[EXACT], model, tokenizer) for name, run in runs.items()]
    show([_table(f"{model_name}, {dtype} on {model.device}, {len(ids):,} tokens", rows)])
    console = Console(highlight=False)
    console.print(Text(f"After {tokenizer.decode(ids[-12:])!r}:"))
    for name, row in zip(runs, rows, strict=True):
        console.print(Text.assemble((f"{name:>9}  ", "bold"), repr(row["continuation"])))
    return {"model": model_name, "dtype": dtype, "tokens": len(ids), "caches": rows}


def _figures(name: str, run: Run, exact: Run, model: Any, tokenizer: Any) -> dict[str, Any]:
    kl, agreement = divergences(exact.logits, run.logits)
    return {
        "cache": label(name, "transformers"),
        "bytes": run.nbytes,
        "bits": 8 * model.dtype.itemsize * run.nbytes / exact.nbytes,
        "kl": kl.mean().item(),
        "top1": agreement.mean().item(),
        "tokens_per_second": None if name == FP8 else run.tokens_per_second,
        "continuation": tokenizer.decode(run.continuation),
    }


def _table(title: str, rows: list[dict[str, Any]]) -> Table:
    styles = {"cache": "", "bytes": ",", "bits": ".2f", "kl": ".5f", "top1": ".1%"}
    styles["tokens_per_second"] = ".1f"
    return Table(
        title,
        ["cache", "bytes", "bits/element", "KL", "top-1", "decode tokens/s"],
        [[figure(row[key], style) for key, style in styles.items()] for row in rows],
        f"KL and top-1 compare the last {SCORED_TOKENS} predictions with the exact cache's.",
    )
