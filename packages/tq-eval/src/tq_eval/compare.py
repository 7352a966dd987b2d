"""`tq compare`: the same text through each cache."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from tq_cache import get_preset
from tq_eval.caches import EXACT, FP8, held_bytes, make_cache
from tq_eval.decoding import PREFILL_CHUNK, Decoder, divergence
from tq_eval.inputs import load_model, read_text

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


def compare_caches(model_name: str, path: Path | None, presets: list[str], tokens: int) -> None:
    for preset in presets:
        get_preset(preset)
    text = read_text(path, tokens)
    model, tokenizer = load_model(model_name)
    if tokens > (
        limit := model.config.get_text_config().max_position_embeddings - GENERATED_TOKENS
    ):
        raise ValueError(f"--tokens can be at most {limit} for this model")
    ids = torch.tensor(tokenizer.encode(text, truncation=True, max_length=tokens))
    if len(ids) < 2 * SCORED_TOKENS:
        raise ValueError(f"the text has {len(ids)} tokens; at least {2 * SCORED_TOKENS} are needed")

    runs = {}
    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task("Calibrating (once per model)", total=1)
        caches = {name: make_cache(name, model, tokenizer) for name in [EXACT, FP8, *presets]}
        progress.advance(task)
        steps = len(ids[:-SCORED_TOKENS].split(PREFILL_CHUNK)) + SCORED_TOKENS
        for name in list(caches):
            advance = functools.partial(progress.advance, progress.add_task(name, total=steps))
            runs[name] = run_cache(model, caches.pop(name), ids, advance)

    console = Console(highlight=False)
    dtype = str(model.dtype).removeprefix("torch.")
    console.print(Text(f"\n{model_name}, {dtype} on {model.device}, {len(ids):,} tokens"))
    console.print(_table(runs, model.dtype))
    console.print(
        f"KL and top-1 compare the last {SCORED_TOKENS} predictions with the exact cache's. The "
        "FP8 cache has no fused kernel here, so its speed says nothing about vLLM's."
    )
    console.print(Text(f"\nAfter {tokenizer.decode(ids[-12:])!r}:"))
    for name, run in runs.items():
        console.print(
            Text.assemble((f"{name:>9}  ", "bold"), repr(tokenizer.decode(run.continuation)))
        )


def _table(runs: dict[str, Run], dtype: torch.dtype) -> Table:
    table, exact = Table("cache"), runs[EXACT]
    for heading in "bytes", "bits/element", "KL", "top-1", "decode tokens/s":
        table.add_column(heading, justify="right")
    for name, run in runs.items():
        kl, agreement = divergence(exact.logits, run.logits)
        bits = 8 * dtype.itemsize * run.nbytes / exact.nbytes
        table.add_row(
            name,
            f"{run.nbytes:,}",
            f"{bits:.2f}",
            f"{kl:.5f}",
            f"{agreement:.1%}",
            f"{run.tokens_per_second:.1f}",
        )
    return table
