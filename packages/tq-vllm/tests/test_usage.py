"""What the API reports as usage, and the cache's metrics, beside those of a stock engine."""

import pytest
from driving import generate, tokens
from families import FAMILIES

BLOCK = 64


def chat(engine, folder, dtype, prompt_lengths, **arguments):
    """Returns each turn's usage, and at the end all counters and gauges."""
    history, usage = tokens(max(prompt_lengths), seed=0), []
    with engine(folder, kv_cache_dtype=dtype, block_size=BLOCK, **arguments) as llm:
        for length in prompt_lengths:
            (request,) = generate(llm, [history[:length]], steps=1, logprobs=None)
            usage.append(
                {
                    "prompt": len(request.prompt_token_ids),
                    "completion": len(request.outputs[0].token_ids),
                    "cached": request.num_cached_tokens,
                    "created": request.num_cache_creation_tokens,
                }
            )
        metrics = {
            (metric.name, metric.labels.get("source")): metric.value
            for metric in llm.get_metrics()
            if hasattr(metric, "value") and ("cache" in metric.name or "tokens" in metric.name)
        }
    return usage, metrics


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (FAMILIES["sliding"], {}),
        (FAMILIES["convolution"], {}),
        (("llama", {"max_position_embeddings": 2048}), {"sinks": BLOCK + 1}),
    ],
    ids=["sliding", "hybrid", "two-blocks-of-sinks"],
)
def test_usage_and_metrics_equal_a_stock_engines(engine, save_model, model, options):
    kind, settings = model
    folder, lengths = save_model(kind, **settings), (40, 100, 360, 420, 490, 500)
    stock_usage, stock_metrics = chat(engine, folder, "auto", lengths)
    usage, metrics = chat(engine, folder, "tq4", lengths, turboquant=options)
    assert [turn["created"] for turn in usage] == [0, 64, 256, 64, 64, 0]
    assert usage == stock_usage
    assert metrics["vllm:prefix_cache_hits", None] == sum(turn["cached"] for turn in usage)
    assert metrics == stock_metrics


def test_a_block_that_is_computed_again_for_the_window_counts_as_created(engine, tiny):
    """A stock engine counts likewise the block that it computes again for the last token."""
    (_, repeated), _ = chat(engine, tiny, "tq4", (330, 330))
    assert (repeated["cached"], repeated["created"]) == (256, 64)
