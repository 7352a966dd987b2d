"""`tq bench generate`: a whole model through `TurboQuantCache`, beside `DynamicCache`."""

import statistics

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

from tq_eval.caches import make_cache
from tq_eval.decoding import PREFILL_CHUNK, Decoder
from tq_eval.errors import UserError
from tq_eval.inputs import context_limit, load_model
from tq_eval.names import EXACT

_STEPS = 48


def bench_generate(model_name: str, presets: list[str], contexts: list[int]) -> list[object]:
    """The caches take turns at every chunk and token, so that they meet the same conditions."""
    model, tokenizer = load_model(model_name)
    config, names = model.config.get_text_config(), [EXACT, *presets]
    limit = context_limit(config)
    if not all(_STEPS < context <= limit for context in contexts):
        raise UserError(f"--context must be from {_STEPS + 1} to {limit}")
    table = Table("context", "cache", "prefill, s", "against exact", "tokens/s", "against exact")
    figures: list[object] = []
    for context in contexts:
        ids = torch.randint(
            config.vocab_size, (context,), generator=torch.Generator().manual_seed(0)
        )
        for name in names:
            warming = Decoder(model, make_cache(name, model, tokenizer))
            warming.feed(ids[:_STEPS])
            warming.feed(ids[:1])
        decoders = [Decoder(model, make_cache(name, model, tokenizer)) for name in names]
        parts = [*ids[:-_STEPS].split(PREFILL_CHUNK), *ids[-_STEPS:].split(1)]
        turns = track(parts, f"{context:,} tokens", console=Console(stderr=True))
        seconds = zip(
            *([decoder.feed(part) for decoder in decoders] for part in turns), strict=True
        )
        results = [(sum(own[:-_STEPS]), 1 / statistics.median(own[-_STEPS:])) for own in seconds]
        for name, (prefill, speed) in zip(names, results, strict=True):
            figures.append(
                {"context": context, "cache": name, "prefill_s": prefill, "tokens_per_s": speed}
            )
            cells = f"{prefill:.2f}", f"{prefill / results[0][0]:.2f}x the time"
            table.add_row(
                f"{context:,}", name, *cells, f"{speed:.1f}", f"{speed / results[0][1]:.2f}x"
            )
    Console().print(table)
    return figures
