"""`tq bench search` compares recall and time with faiss, on sentence embeddings."""

import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import faiss
import torch
from transformers import AutoModel, AutoTokenizer

from tq_core import Quantizer, TurboQuantMSE, TurboQuantProd
from tq_eval.errors import UserError
from tq_eval.inputs import read_text
from tq_eval.report.terminal import Table, print_tables, track

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
K = 10
_MIN_SENTENCES = 400
_SENTENCE_TOKENS = 64

Search = Callable[[torch.Tensor], torch.Tensor]
Builder = Callable[[torch.Tensor], tuple[float, Search]]
"""Indexes the vectors. Returns the bytes per vector, and a function from queries to neighbours."""


@torch.no_grad()
def embed(paths: list[Path], count: int) -> torch.Tensor:
    """Returns unit vectors for up to `count` distinct sentences, in seeded random order."""
    limit = count * _SENTENCE_TOKENS
    texts = [read_text(path, limit) for path in paths] or [read_text(None, limit)]
    pieces = (" ".join(s.split()) for text in texts for s in re.split(r"(?<=[.!?])\s+", text))
    sentences = list(dict.fromkeys(piece for piece in pieces if len(piece) >= 30))
    if len(sentences) < _MIN_SENTENCES:
        raise UserError(f"the text has {len(sentences)} sentences; {_MIN_SENTENCES} are needed")
    generator = torch.Generator().manual_seed(0)
    chosen = torch.randperm(len(sentences), generator=generator)[:count]
    sentences = sorted((sentences[i] for i in chosen), key=len)
    tokenizer, model = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)
    sums = []
    for first in track(range(0, len(sentences), 64), "Embedding"):
        options = {"padding": True, "truncation": True, "max_length": _SENTENCE_TOKENS}
        batch = tokenizer(sentences[first : first + 64], return_tensors="pt", **options)
        sums.append((model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1))
    shuffled = torch.cat(sums)[torch.randperm(len(sentences), generator=generator)]
    return torch.nn.functional.normalize(shuffled)


def _turboquant(make: Callable[[int], Quantizer]) -> Builder:
    def build(vectors: torch.Tensor) -> tuple[float, Search]:
        quantizer = make(vectors.shape[1])
        codes = quantizer.quantize(vectors)
        return codes.nbytes / len(codes), lambda queries: quantizer.search(queries, codes, K)[1]

    return build


def _faiss(description: str) -> Builder:
    def build(vectors: torch.Tensor) -> tuple[float, Search]:
        index = faiss.index_factory(vectors.shape[1], description, faiss.METRIC_INNER_PRODUCT)
        index.train(vectors.numpy())
        index.add(vectors.numpy())
        size = len(faiss.serialize_index(index)) / len(vectors)
        return size, lambda queries: torch.from_numpy(index.search(queries.numpy(), K)[1])

    return build


def _methods(dim: int, bits: int) -> Iterator[tuple[str, Builder]]:
    yield "TurboQuantMSE, unbiased", _turboquant(lambda d: TurboQuantMSE(d, bits, unbiased=True))
    yield "TurboQuantProd", _turboquant(lambda d: TurboQuantProd(d, bits))
    rabitq = "RR,RaBitQfs" if bits == 1 else f"RR,RaBitQfs{bits}"
    for description in f"PQ{dim * bits // 8}x8np", f"PQ{dim * bits // 4}x4fs", rabitq:
        yield f"faiss {description}", _faiss(description)


def _timed(function: Callable[[torch.Tensor], Any], argument: torch.Tensor) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(argument), time.perf_counter() - started


def bench_search(paths: list[Path], count: int) -> list[dict[str, Any]]:
    """Prints the comparison, and returns a row for each bit width and method."""
    embeddings = embed(paths, count)
    queries, vectors = embeddings.tensor_split([len(embeddings) // 12])
    true_neighbours = (queries @ vectors.T).topk(K).indices
    headings = ["bits", "method", "bytes/vector", f"recall@{K}", "train + encode, s", "search, s"]
    figures, rows = [], []
    for bits in track((1, 2, 4), "Indexing"):
        for name, build in _methods(vectors.shape[1], bits):
            (size, search), build_seconds = _timed(build, vectors)
            found, search_seconds = _timed(search, queries)
            recall = (found[:, :, None] == true_neighbours[:, None]).any(2).float().mean().item()
            values = [bits, name, size, recall, build_seconds, search_seconds]
            figures.append(dict(zip(headings, values, strict=True)))
            cells = [f"{x:.3f}" for x in (recall, build_seconds, search_seconds)]
            rows.append([str(bits), name, f"{size:.0f}", *cells])
    title = f"{len(vectors):,} vectors, {len(queries):,} queries"
    caption = "faiss's bytes include its codebooks and rotation. TurboQuant's come from a seed."
    print_tables([Table(title, headings, rows, caption)])
    return figures
