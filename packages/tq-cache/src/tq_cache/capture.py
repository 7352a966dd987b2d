"""Measure a model's keys and values on a bundled text. Engines supply the forward pass.

Keys are cached after RoPE, so their statistics must cover every position, though the text is short.
Each passage therefore runs twice in one batch: at its true positions, and at random ones. Both
copies are handed the first one's attention output. Their hidden states stay equal, and the model's
own RoPE, whatever its kind, spreads the second copy's queries and keys over the whole range.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib.resources import files
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from tq_cache.profile import LayerStatistics
from tq_core import Statistics

TOKENS = 2048
PASSAGE_TOKENS = 1024
_SINKS = 4
"""A passage's first tokens are unlike the others, and the cache keeps such tokens exactly."""
_READOUT_NAMES = ("o_proj", "out_proj", "dense", "c_proj", "wo")

Encoder = Callable[[str], list[int]]


class Sample(NamedTuple):
    """Both are `[passages, 2, tokens]`: a passage at its true positions, then at random ones."""

    ids: torch.Tensor
    positions: torch.Tensor


def calibration_sample(encode: Encoder | None, vocab_size: int, max_positions: int) -> Sample:
    """The bundled text through `encode`; without an encoder, seeded random tokens."""
    random = np.random.RandomState(0)
    length = max(2 * _SINKS, min(PASSAGE_TOKENS, max_positions))
    if encode:
        text = encode(files("tq_cache").joinpath("calibration.txt").read_text(encoding="utf-8"))
        opening = encode("")[:1]
        if not text or max(text) >= vocab_size:
            raise ValueError(f"the tokenizer does not fit the model's vocabulary of {vocab_size}")
        ids = np.resize(text, (TOKENS // length, length))
        ids[:, : len(opening)] = opening
    else:
        ids = random.randint(vocab_size, size=(TOKENS // length, length))
    true = np.broadcast_to(np.arange(length) % max_positions, ids.shape)
    positions = np.stack([true, random.randint(max_positions, size=ids.shape)], 1)
    return Sample(torch.from_numpy(np.stack([ids, ids], 1)), torch.from_numpy(positions))


class Recorder:
    """Stands in for attention while the passages of a `Sample` run, one forward pass each."""

    def __init__(self) -> None:
        self._passes: dict[int, list[LayerStatistics]] = defaultdict(list)

    def statistics(self, passages: int) -> dict[int, LayerStatistics]:
        for layer, passes in self._passes.items():
            if len(passes) != passages:
                raise ValueError(
                    f"layer {layer} does not attend once per pass, as TurboQuant needs"
                )
        return {
            layer: LayerStatistics(*map(Statistics.pool, zip(*passes, strict=True)))
            for layer, passes in self._passes.items()
        }

    def attend(
        self,
        layer: int,
        owner: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        """Tensors are `[2, heads, tokens, dim]`. `owner` holds the output projection."""
        kv_heads, dtype = key.shape[1], query.dtype

        def by_kv_head(x: torch.Tensor) -> torch.Tensor:
            return x[0, :, _SINKS:].reshape(kv_heads, -1, x.shape[-1])

        true, spread = zip(*(x.float().chunk(2) for x in (query, key, value)), strict=True)
        queries, keys, values = map(by_kv_head, spread)
        if passes := self._passes[layer]:
            readout = passes[0].values.metric
        else:
            by_head = torch.stack(list(_readout_metrics(owner, query.shape[1], value)))
            readout = by_head.unflatten(0, (kv_heads, -1)).mean(1)
        asked = queries.mT @ queries * (scale**2 / queries.shape[1])
        passes.append(
            LayerStatistics(Statistics.measure(keys, asked), Statistics.measure(values, readout))
        )
        output = scaled_dot_product_attention(
            true[0], true[1], true[2], is_causal=True, scale=scale, enable_gqa=True
        )
        return output.to(dtype).repeat(2, 1, 1, 1)


def _readout_metrics(
    owner: torch.nn.Module, heads: int, like: torch.Tensor
) -> Iterator[torch.Tensor]:
    """Each query head's Gram matrix of the output projection; the identity if there is none.

    The projection is probed rather than read, because its weights may be quantized.
    """
    dim = like.shape[-1]
    projection = next((getattr(owner, n) for n in _READOUT_NAMES if hasattr(owner, n)), None)
    for head in range(heads):
        if projection is None:
            yield torch.eye(dim, device=like.device)
            continue
        probe = like.new_zeros(dim + 1, heads * dim)
        probe[1:, head * dim : (head + 1) * dim].fill_diagonal_(1)
        response = projection(probe)
        response = (response[0] if isinstance(response, tuple) else response).float()
        columns = response[1:] - response[0]
        yield columns @ columns.T
