"""Measure where each head's keys and values lie, and what an error in them costs.

An error matters only as far as attention falls on compressed tokens. With `p` a query's attention
to such a token, an error `e` in its value moves the output by `p * e`. An error in its key moves it
by `p * dot(query, e) * (value - output)`. Both are measured after the output projection, and
against all that attention has added to the residual stream so far.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from tq_cache.errors import UsageError
from tq_cache.capture.profile import LayerStatistics
from tq_core import Statistics
from tq_kernels import Scoring

_SINKS, _WINDOW = 4, 32
"""The tokens assumed to be exact. Other settings use the same statistics."""

_QUERY_EMPHASIS, _TOKEN_EMPHASIS = 0.75, 0.25
"""A few queries and tokens hold most of the stake. Powers below one temper their say."""

_READOUT_NAMES = ("o_proj", "out_proj", "dense", "c_proj", "wo")
_TINY = 1e-30


class Site(NamedTuple):
    """One attention layer.

    - `projection` takes its output, `[tokens, heads * dim]`, to the residual stream.
    - With MLA, queries are absorbed, the one key is the latent then the RoPE key, and the value is
      the latent. `expansion [heads, latent, dim]` then comes before the projection.
    - `source` is the layer whose cache it reads, if it has none of its own.
    """

    number: int
    scoring: Scoring
    projection: Callable[[torch.Tensor], torch.Tensor] | None
    expansion: torch.Tensor | None = None
    source: int | None = None


def output_projection(owner: torch.nn.Module) -> Any:
    """The attention module's output projection, or None if it has none by a known name."""
    return next((getattr(owner, name) for name in _READOUT_NAMES if hasattr(owner, name)), None)


class Measurement(NamedTuple):
    statistics: LayerStatistics
    energy: float
    """What the layer adds to the residual stream, squared."""
    source: int | None


@dataclass
class _Layer:
    readout: torch.Tensor
    """Before any expansion, with which all layers' would take gigabytes."""
    source: int | None
    passes: list[LayerStatistics] = field(default_factory=list)
    output_energy: float = 0


class Recorder:
    """Stands in for attention while the passages of a `Sample` run, one forward pass each."""

    def __init__(self) -> None:
        self._layers: dict[int, _Layer] = {}

    def attend(
        self, site: Site, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        """Tensors, and the result, are `[2, heads, tokens, dim]`."""
        if site.number not in self._layers:
            readout = _readout_metrics(site, query.shape[1], value).cpu()
            self._layers[site.number] = _Layer(readout, site.source)
        layer, kv_heads, scoring = self._layers[site.number], key.shape[1], site.scoring
        queries = (query.float() * scoring.scale).unflatten(1, (kv_heads, -1))
        readout = layer.readout.to(query.device)
        if site.expansion is not None:
            readout = site.expansion.float() @ readout @ site.expansion.float().mT
        readout = readout.unflatten(0, (kv_heads, -1))
        sinks = scoring.sink_logits
        heads = zip(
            queries.unbind(1),
            key[0].float(),
            value[0].float(),
            readout,
            [None] * kv_heads if sinks is None else sinks.view(kv_heads, -1, 1, 1),
            strict=True,
        )
        by_head = zip(*(_measure_head(scoring, *head) for head in heads), strict=True)
        output, key_metric, value_metric, weights = map(torch.stack, by_head)
        energies = (output @ readout) * output
        layer.output_energy += energies[:, :, _SINKS:].sum().item() / key.shape[2]
        layer.passes.append(
            LayerStatistics(
                Statistics.measure(key[1, :, _SINKS:], key_metric, weights[:, _SINKS:]),
                Statistics.measure(value[1, :, _SINKS:], value_metric, weights[:, _SINKS:]),
            )
        )
        return output.flatten(0, 1).to(query.dtype).repeat(2, 1, 1, 1)

    def measurements(self, passages: int) -> dict[int, Measurement]:
        found = {}
        for number, layer in self._layers.items():
            if len(layer.passes) != passages:
                raise UsageError(
                    f"layer {number} does not attend once per pass, as TurboQuant needs"
                )
            sides = LayerStatistics(*map(Statistics.pool, zip(*layer.passes, strict=True)))
            found[number] = Measurement(sides, layer.output_energy / passages, layer.source)
        return found


def join_shards(shards: Sequence[Measurement]) -> Measurement:
    """A layer's measurement from those of its tensor-parallel ranks, in order."""

    def join(parts: Sequence[Statistics]) -> Statistics:
        return Statistics(*map(torch.cat, zip(*(vars(x).values() for x in parts), strict=True)))

    sides = map(join, zip(*(shard.statistics for shard in shards), strict=True))
    return Measurement(LayerStatistics(*sides), sum(s.energy for s in shards), shards[0].source)


def weigh(measurements: Mapping[int, Measurement]) -> dict[int, LayerStatistics]:
    """The statistics of the layers that have a cache, with the metrics of all that read it."""
    found: dict[int, LayerStatistics] = {}
    total = _TINY
    for number, (statistics, energy, source) in sorted(measurements.items()):
        total += energy
        sides = [replace(side, metric=side.metric / total) for side in statistics]
        if source is not None:
            pairs = zip(found[source], sides, strict=True)
            sides = [replace(own, metric=own.metric + added.metric) for own, added in pairs]
        found[number if source is None else source] = LayerStatistics(*sides)
    return found


def _measure_head(
    scoring: Scoring,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    readout: torch.Tensor,
    sink_logits: torch.Tensor | None,
) -> tuple[torch.Tensor, ...]:
    """One KV head's attention output, its keys' and values' metrics, and its tokens' weights."""
    true, spread = queries
    position = torch.arange(len(keys), device=keys.device)
    age = position[:, None] - position
    scores, slopes = true @ keys.T, None
    if scoring.soft_cap:
        slopes = 1 - scores.div_(scoring.soft_cap).tanh_().square()
        scores *= scoring.soft_cap
    scores.masked_fill_((age < 0) | (age >= (scoring.sliding_window or len(keys))), -torch.inf)
    attention = scores.softmax(-1)
    if sink_logits is not None:
        attention *= (scores.logsumexp(-1, keepdim=True) - sink_logits).sigmoid()
    output = attention @ values
    squares = attention.mul_((age >= _WINDOW) & (position >= _SINKS)).square_()
    value_metric = (readout * squares.sum(-1).mean(1)[:, None, None]).sum(0)
    token_weights = (squares.sum((0, 1)) + _TINY) ** _TOKEN_EMPHASIS
    if slopes is not None:
        # A score near the cap hardly moves with its key.
        squares *= slopes.square_()
    # The sum over tokens of p^2 |value - output|^2, expanded into matrix products.
    felt = values @ readout
    stake = (
        (squares @ (felt * values).sum(-1, keepdim=True))[..., 0]
        - 2 * ((squares @ felt) * output).sum(-1)
        + squares.sum(-1) * ((output @ readout) * output).sum(-1)
    ).clamp_min(0)
    weights = (stake + _TINY) ** _QUERY_EMPHASIS
    weighted = spread * (weights / weights.sum())[..., None]
    key_metric = (weighted.mT @ spread).sum(0) * stake.mean(1).sum()
    return output, key_metric, value_metric, token_weights


def _readout_metrics(site: Site, heads: int, like: torch.Tensor) -> torch.Tensor:
    """Each query head's Gram matrix of the output projection; the identity if there is none.

    The projection is probed rather than read, because its weights may be quantized.
    """
    dim = (like if site.expansion is None else site.expansion).shape[-1]
    metrics = torch.eye(dim, dtype=torch.float32, device=like.device).repeat(heads, 1, 1)
    if site.projection is not None:
        for head in range(heads):
            probe = like.new_zeros(dim + 1, heads * dim)
            probe[1:, head * dim : (head + 1) * dim].fill_diagonal_(1)
            response = site.projection(probe).float()
            columns = response[1:] - response[0]
            metrics[head] = columns @ columns.T
    return metrics
