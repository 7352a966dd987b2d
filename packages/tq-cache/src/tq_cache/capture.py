"""Measure where each head's keys and values lie, and what an error in them costs.

An error matters only as far as attention falls on compressed tokens. With `p` a query's attention
to such a token, an error `e` in its value moves the output by `p * e`. An error in its key moves it
by `p * dot(query, e) * (value - output)`. Both are measured after the output projection, and
against all that attention has added to the residual stream so far.
"""

from dataclasses import dataclass, field, replace

import torch

from tq_cache.profile import LayerStatistics
from tq_core import Statistics

_SINKS, _WINDOW = 4, 32
"""The tokens assumed to be exact. Other settings use the same statistics."""

_QUERY_EMPHASIS, _TOKEN_EMPHASIS = 0.75, 0.25
"""A few queries and tokens hold most of the stake. Powers below one temper their say."""

_READOUT_NAMES = ("o_proj", "out_proj", "dense", "c_proj", "wo")
_TINY = 1e-30


@dataclass
class _Layer:
    readout: torch.Tensor
    passes: list[LayerStatistics] = field(default_factory=list)
    output_energy: float = 0


class Recorder:
    """Stands in for attention while the passages of a `Sample` run, one forward pass each."""

    def __init__(self) -> None:
        self._layers: dict[int, _Layer] = {}

    def attend(
        self,
        number: int,
        owner: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        """Tensors are `[2, heads, tokens, dim]`. `owner` holds the output projection."""
        if number not in self._layers:
            self._layers[number] = _Layer(_readout_metrics(owner, query.shape[1], value).cpu())
        layer, kv_heads = self._layers[number], key.shape[1]
        queries = (query.float() * scale).unflatten(1, (kv_heads, -1))
        readout = layer.readout.to(query.device).unflatten(0, (kv_heads, -1))
        heads = zip(queries.unbind(1), key[0].float(), value[0].float(), readout, strict=True)
        by_head = zip(*(_measure_head(*head) for head in heads), strict=True)
        output, key_metric, value_metric, weights = map(torch.stack, by_head)
        layer.output_energy += ((output @ readout) * output)[
            :, :, _SINKS:
        ].sum().item() / key.shape[2]
        layer.passes.append(
            LayerStatistics(
                Statistics.measure(key[1, :, _SINKS:], key_metric, weights[:, _SINKS:]),
                Statistics.measure(value[1, :, _SINKS:], value_metric, weights[:, _SINKS:]),
            )
        )
        return output.flatten(0, 1).to(query.dtype).repeat(2, 1, 1, 1)

    def statistics(self, passages: int) -> dict[int, LayerStatistics]:
        found, energy = {}, _TINY
        for number, layer in self._layers.items():
            if len(layer.passes) != passages:
                raise ValueError(
                    f"layer {number} does not attend once per pass, as TurboQuant needs"
                )
            energy += layer.output_energy / passages
            sides = map(Statistics.pool, zip(*layer.passes, strict=True))
            found[number] = LayerStatistics(*(replace(s, metric=s.metric / energy) for s in sides))
        return found


def _measure_head(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, readout: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """One KV head's attention output, its keys' and values' metrics, and its tokens' weights."""
    true, spread = queries
    position = torch.arange(len(keys), device=keys.device)
    age = position[:, None] - position
    attention = (true @ keys.T).masked_fill_(age < 0, -torch.inf).softmax(-1)
    output = attention @ values
    squares = attention.mul_((age >= _WINDOW) & (position >= _SINKS)).square_()
    exposure = squares.sum(-1)
    # The sum over tokens of p^2 |value - output|^2, expanded into matrix products.
    felt = values @ readout
    stake = (
        (squares @ (felt * values).sum(-1, keepdim=True))[..., 0]
        - 2 * ((squares @ felt) * output).sum(-1)
        + exposure * ((output @ readout) * output).sum(-1)
    ).clamp_min(0)
    weights = (stake + _TINY) ** _QUERY_EMPHASIS
    weighted = spread * (weights / weights.sum())[..., None]
    key_metric = (weighted.mT @ spread).sum(0) * stake.mean(1).sum()
    value_metric = (readout * exposure.mean(1)[:, None, None]).sum(0)
    return output, key_metric, value_metric, (squares.sum((0, 1)) + _TINY) ** _TOKEN_EMPHASIS


def _readout_metrics(owner: torch.nn.Module, heads: int, like: torch.Tensor) -> torch.Tensor:
    """Each query head's Gram matrix of the output projection; the identity if there is none.

    The projection is probed rather than read, because its weights may be quantized.
    """
    dim = like.shape[-1]
    projection = next((getattr(owner, n) for n in _READOUT_NAMES if hasattr(owner, n)), None)
    if projection is None:
        return torch.eye(dim, dtype=torch.float32).repeat(heads, 1, 1)
    metrics = []
    for head in range(heads):
        probe = like.new_zeros(dim + 1, heads * dim)
        probe[1:, head * dim : (head + 1) * dim].fill_diagonal_(1)
        response = projection(probe)
        response = (response[0] if isinstance(response, tuple) else response).float()
        columns = response[1:] - response[0]
        metrics.append(columns @ columns.T)
    return torch.stack(metrics)
