"""Feed a model through a cache, and compare logits."""

import os

import torch

from tq_cache.hf.routing import cache_keyword

DEVICE = "cuda" if os.environ.get("TQ_TEST_GPU") == "1" else "cpu"
EVERYTHING = 10**6


def using(model, cache):
    """The cache as a keyword argument, under the name that this version of transformers prefers."""
    return {cache_keyword(model): cache}


def feed(model, cache, ids, chunk=1000, mask=None):
    logits = []
    for part in ids.split(chunk, 1):
        seen = None if mask is None else mask[:, : cache.get_seq_length() + part.shape[1]]
        positions = None if mask is None else (seen.cumsum(1) - 1).clamp_min(0)[:, -part.shape[1] :]
        output = model(part, attention_mask=seen, position_ids=positions, **using(model, cache))
        logits.append(output.logits.float())
    return torch.cat(logits, 1)


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def decoded(model, cache, ids):
    """Logits of the last 16 tokens, which read nearly all of their history from pages."""
    feed(model, cache, ids[:, :-16], 128)
    return feed(model, cache, ids[:, -16:], 1)


def ruin(cache):
    """Zero the pages, and leave the exact tokens."""
    for store in cache._contents.stores.values():
        for layer in store.layers.values():
            layer.pages.zero_()
