"""Measures the distribution of each head's keys and values, and what an error in them costs.

An error matters only as far as attention falls on compressed tokens. With `p` a query's attention
to such a token, an error `e` in its value moves the output by `p * e`. An error in its key moves it
by `p * dot(query, e) * (value - output)`. Both are measured after the output projection, and
against all that attention has added to the residual stream so far.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from tq_cache.capture.profile import LayerStatistics
from tq_cache.errors import UsageError
from tq_cache.layer import LayerSpec
from tq_core import Statistics
from tq_kernels import Scoring

_SINKS, _WINDOW = 4, 32
"""This many tokens are assumed to be exact. Other settings use the same statistics."""

_QUERY_EMPHASIS, _TOKEN_EMPHASIS = 0.75, 0.25
"""Error weights are heavy-tailed. Exponents below 1 keep a few of them from dominating."""

_PROJECTION_NAMES = ("o_proj", "out_proj", "dense", "c_proj", "wo")
_TINY = 1e-30


class OutputMap(NamedTuple):
    """The linear map from a layer's attention output to the residual stream.

    `projection` takes `[tokens, heads * dim]`, and None stands for the identity. With MLA, queries
    are absorbed, so `expansion [heads, latent, dim]` comes before the projection.
    """

    projection: Callable[[torch.Tensor], torch.Tensor] | None = None
    expansion: torch.Tensor | None = None


def output_projection(owner: torch.nn.Module) -> Any:
    """Returns the attention module's output projection, or None if it has none by a known name."""
    return next((getattr(owner, name) for name in _PROJECTION_NAMES if hasattr(owner, name)), None)


class Measurement(NamedTuple):
    statistics: LayerStatistics
    energy: float
    """This is the squared norm of what the layer adds to the residual stream for a token."""
    source: int


@dataclass
class _LayerRecord:
    gram: torch.Tensor
    """These are the output projection's Gram matrices.

    With MLA's expansion they would take gigabytes.
    """
    source: int
    passes: list[LayerStatistics] = field(default_factory=list)
    output_energy: float = 0


class Recorder:
    """Stands in for attention while the calibration passages run, one forward pass each."""

    def __init__(self) -> None:
        self._layers: dict[int, _LayerRecord] = {}

    def attend(
        self,
        spec: LayerSpec,
        scoring: Scoring,
        output_map: OutputMap,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
    ) -> torch.Tensor:
        """Records one layer's pass. Tensors, and the result, are `[2, heads, tokens, dim]`."""
        if spec.number not in self._layers:
            gram = _projection_grams(output_map, query.shape[1], value).cpu()
            self._layers[spec.number] = _LayerRecord(gram, spec.source)
        layer, num_kv_heads = self._layers[spec.number], key.shape[1]
        queries = (query.float() * scoring.scale).unflatten(1, (num_kv_heads, -1))
        gram = layer.gram.to(query.device)
        if (expansion := output_map.expansion) is not None:
            gram = expansion.float() @ gram @ expansion.float().mT
        gram = gram.unflatten(0, (num_kv_heads, -1))
        sinks = scoring.sink_logits
        heads = zip(
            queries.unbind(1),
            key[0].float(),
            value[0].float(),
            gram,
            [None] * num_kv_heads if sinks is None else sinks.view(num_kv_heads, -1, 1, 1),
            strict=True,
        )
        by_head = zip(*(_measure_head(scoring, *head) for head in heads), strict=True)
        output, key_metric, value_metric, weights = map(torch.stack, by_head)
        energies = (output @ gram) * output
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
    """Joins the measurements of a layer's tensor-parallel ranks, in order."""

    def join(parts: Sequence[Statistics]) -> Statistics:
        return Statistics(*map(torch.cat, zip(*(vars(x).values() for x in parts), strict=True)))

    sides = map(join, zip(*(shard.statistics for shard in shards), strict=True))
    return Measurement(LayerStatistics(*sides), sum(s.energy for s in shards), shards[0].source)


def weigh(measurements: Mapping[int, Measurement]) -> dict[int, LayerStatistics]:
    """Returns the statistics of each cache, with the metrics of all the layers that read it.

    A layer's metrics are divided by the energy that attention has added up to and in that layer.
    """
    found: dict[int, LayerStatistics] = {}
    total_energy = _TINY
    for number, (statistics, energy, source) in sorted(measurements.items()):
        total_energy += energy
        sides = [replace(side, metric=side.metric / total_energy) for side in statistics]
        if source != number:
            pairs = zip(found[source], sides, strict=True)
            sides = [replace(own, metric=own.metric + added.metric) for own, added in pairs]
        found[source] = LayerStatistics(*sides)
    return found


def _measure_head(
    scoring: Scoring,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    gram: torch.Tensor,
    sink_logits: torch.Tensor | None,
) -> tuple[torch.Tensor, ...]:
    """Returns one KV head's output, the metrics of its keys and values, and its token weights."""
    at_true_positions, at_random_positions = queries
    position = torch.arange(len(keys), device=keys.device)
    age = position[:, None] - position
    scores, slopes = at_true_positions @ keys.T, None
    if scoring.soft_cap:
        slopes = 1 - scores.div_(scoring.soft_cap).tanh_().square()
        scores *= scoring.soft_cap
    scores.masked_fill_((age < 0) | (age >= (scoring.sliding_window or len(keys))), -torch.inf)
    attention = scores.softmax(-1)
    if sink_logits is not None:
        attention *= (scores.logsumexp(-1, keepdim=True) - sink_logits).sigmoid()
    output = attention @ values
    squares = attention.mul_((age >= _WINDOW) & (position >= _SINKS)).square_()
    value_metric = (gram * squares.sum(-1).mean(1)[:, None, None]).sum(0)
    token_weights = (squares.sum((0, 1)) + _TINY) ** _TOKEN_EMPHASIS
    if slopes is not None:
        # A score near the cap hardly moves with its key.
        squares *= slopes.square_()
    # The sum over tokens of p^2 |value - output|^2, expanded into matrix products.
    projected = values @ gram
    sensitivity = (
        (squares @ (projected * values).sum(-1, keepdim=True))[..., 0]
        - 2 * ((squares @ projected) * output).sum(-1)
        + squares.sum(-1) * ((output @ gram) * output).sum(-1)
    ).clamp_min(0)
    weights = (sensitivity + _TINY) ** _QUERY_EMPHASIS
    weighted = at_random_positions * (weights / weights.sum())[..., None]
    key_metric = (weighted.mT @ at_random_positions).sum(0) * sensitivity.mean(1).sum()
    return output, key_metric, value_metric, token_weights


def _projection_grams(output_map: OutputMap, heads: int, like: torch.Tensor) -> torch.Tensor:
    """Returns each query head's Gram matrix of the output projection, or else the identity.

    The projection is probed rather than read, because its weights may be quantized.
    """
    dim = (like if output_map.expansion is None else output_map.expansion).shape[-1]
    metrics = torch.eye(dim, dtype=torch.float32, device=like.device).repeat(heads, 1, 1)
    if output_map.projection is not None:
        for head in range(heads):
            probe = like.new_zeros(dim + 1, heads * dim)
            probe[1:, head * dim : (head + 1) * dim].fill_diagonal_(1)
            response = output_map.projection(probe).float()
            columns = response[1:] - response[0]
            metrics[head] = columns @ columns.T
    return metrics
