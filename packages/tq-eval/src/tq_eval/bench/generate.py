"""`tq bench generate` times a whole model with `TurboQuantCache` and with `DynamicCache`."""

import statistics
from typing import Any, NamedTuple

import torch

from tq_eval.cache_names import EXACT
from tq_eval.caches import make_cache
from tq_eval.engines.base import PREFILL_CHUNK
from tq_eval.engines.decoding import Decoder
from tq_eval.errors import UserError
from tq_eval.inputs import context_limit, load_model
from tq_eval.report.terminal import Table, print_tables, track

_DECODE_STEPS = 48


class GenerationSpeed(NamedTuple):
    context: int
    cache: str
    prefill_s: float
    tokens_per_s: float


def bench_generate(
    model_name: str, presets: list[str], contexts: list[int]
) -> list[dict[str, Any]]:
    """Prints the timings, and returns a row for each context and cache."""
    model, tokenizer = load_model(model_name)
    limit = context_limit(model.config)
    if not all(_DECODE_STEPS < context <= limit for context in contexts):
        raise UserError(f"--context must be from {_DECODE_STEPS + 1} to {limit}")
    figures, rows = [], []
    for context in contexts:
        speeds = _time_caches(model, tokenizer, [EXACT, *presets], context)
        exact = speeds[0]
        for speed in speeds:
            figures.append(speed._asdict())
            rows.append(
                [
                    f"{context:,}",
                    speed.cache,
                    f"{speed.prefill_s:.2f}",
                    f"{speed.prefill_s / exact.prefill_s:.2f}x the time",
                    f"{speed.tokens_per_s:.1f}",
                    f"{speed.tokens_per_s / exact.tokens_per_s:.2f}x",
                ]
            )
    headings = ["context", "cache", "prefill, s", "against exact", "tokens/s", "against exact"]
    print_tables([Table(model_name, headings, rows)])
    return figures


def _time_caches(
    model: Any, tokenizer: Any, caches: list[str], context: int
) -> list[GenerationSpeed]:
    """Runs the caches in turn at every step, so that changes in load affect them all alike."""
    vocab_size = model.config.get_text_config().vocab_size
    ids = torch.randint(vocab_size, (context,), generator=torch.Generator().manual_seed(0))
    for cache in caches:
        warm_up = Decoder(model, make_cache(cache, model, tokenizer))
        warm_up.feed(ids[:_DECODE_STEPS])
        warm_up.feed(ids[:1])
    decoders = [Decoder(model, make_cache(cache, model, tokenizer)) for cache in caches]
    steps = ids[:-_DECODE_STEPS].split(PREFILL_CHUNK) + ids[-_DECODE_STEPS:].split(1)
    step_seconds: list[list[float]] = [[] for _ in caches]
    for step in track(steps, f"{context:,} tokens"):
        for decoder, seconds in zip(decoders, step_seconds, strict=True):
            seconds.append(decoder.feed(step))
    return [
        GenerationSpeed(
            context,
            cache,
            prefill_s=sum(seconds[:-_DECODE_STEPS]),
            tokens_per_s=1 / statistics.median(seconds[-_DECODE_STEPS:]),
        )
        for cache, seconds in zip(caches, step_seconds, strict=True)
    ]
