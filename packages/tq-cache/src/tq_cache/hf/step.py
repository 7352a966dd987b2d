"""One forward pass: from transformers' padded rows to the store's ragged sequences and back."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.nn.functional import pad

from tq_cache.hf.masks import causal_band, is_spelled_out
from tq_cache.hf.padding import Padding
from tq_cache.hf.routing import AttentionCall, UnsupportedError
from tq_cache.hf.sliding import ShortenedRow, attend_shortened, shortened_rows
from tq_cache.hf.survey import HfLayer, NewTokens
from tq_cache.score.dense import attend_exactly
from tq_cache.store.sequences import SequenceStore
from tq_kernels import Scoring


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, where it would otherwise leave out attention silently."""

    @staticmethod
    def forward(_: Any, output: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return output.clone()

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> NoReturn:
        raise UnsupportedError("gradients")


class ForwardStep:
    """Runs the attention of one forward pass.

    There is one store for each sliding window. Layers in `exact` get their whole history from the
    model.
    """

    def __init__(
        self,
        layers: Sequence[HfLayer],
        stores: Mapping[int | None, SequenceStore],
        exact: Container[int],
        padding: Padding,
    ) -> None:
        self._pending, self._stores, self._exact = iter(layers), stores, exact
        self._padding = padding
        self._real: torch.Tensor | None = None
        self._kept: torch.Tensor | None = None
        self._shortened: dict[int | None, list[ShortenedRow]] = {}
        self._batch = self._tokens = 0
        self.new_tokens: NewTokens = {}

    def begin(self, batch: int, tokens: int, attention_mask: Any, keep_past: bool) -> None:
        self._batch, self._tokens, counts = batch, tokens, [tokens] * batch
        self._real = self._padding.extended(attention_mask, batch, tokens)
        if self._real is not None and not (new := self._real[:, -tokens:]).all():
            self._kept, counts = new.flatten().nonzero()[:, 0], new.sum(1).tolist()
        for window, store in self._stores.items():
            store.begin(counts, keep_past)
            if window and self._real is not None:
                self._shortened[window] = shortened_rows(self._real, tokens, window)

    def attend(self, call: AttentionCall) -> torch.Tensor:
        layer = next(self._pending, None)
        if layer is None or layer.source not in self.new_tokens:
            raise UnsupportedError(
                "a forward pass whose layers do not all write to it",
                "pass it as cache= if the model takes that, and leave use_cache on",
            )
        pair = layer.take(self.new_tokens)
        if layer.source in self._exact:
            return self._attend_exactly(call, layer)
        if pair[0].shape[0] != self._batch or pair[0].shape[2] != self._tokens:
            raise UnsupportedError("models that cache other tokens than they are given")
        query = call.query
        if absent := self._tokens - query.shape[2]:
            # A layer that only reads a cache may skip the tokens whose logits nobody asked for.
            query = pad(query, (0, 0, absent, 0))
        # Under autocast RoPE may leave queries and keys wider than values.
        dtype, device = call.value.dtype, layer.device
        q, k, v = (self._ragged(x.detach().to(device, dtype)) for x in layer.operands(query, *pair))
        store = self._stores[layer.shape.sliding_window]
        if is_spelled_out(call.mask) and not self._is_usual(call.mask, layer.shape.sliding_window):
            if self._padding.length:
                raise UnsupportedError(
                    "tokens that see later ones, as an image's may, once it holds anything",
                    "give the whole prompt to a new cache in one call",
                )
            if layer.is_last_reader:
                store.write(layer.source, k, v)
            return self._attend_exactly(call, layer)
        output = self._attend_stored(call, layer, q, k, v)
        output = layer.result(self._padded(output).to(query.device))
        if query.requires_grad or call.key.requires_grad or call.value.requires_grad:
            output = _NoGradient.apply(output, query, call.key, call.value)
        return output[:, absent:].contiguous() if absent else output

    def commit(self) -> None:
        if next(self._pending, None) is not None:
            raise UnsupportedError("a forward pass that leaves out layers")
        for store in self._stores.values():
            store.commit()
        self._padding.length += self._tokens
        self._padding.real = self._real

    def _attend_stored(
        self, call: AttentionCall, layer: HfLayer, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor:
        store, number = self._stores[layer.shape.sliding_window], layer.source
        sinks = None if call.sink_logits is None else call.sink_logits.to(layer.device)
        if not (rows := self._shortened.get(layer.shape.sliding_window)):
            return store.attend(
                number, q, k, v, call.scale, call.soft_cap, sinks, layer.is_last_reader
            )
        output = store.attend(number, q, k, v, call.scale, call.soft_cap, sinks, write=False)
        scoring = Scoring(call.scale, None, call.soft_cap, sinks)
        for row in rows:
            own = q[row.tokens], k[row.tokens], v[row.tokens]
            output[row.tokens] = attend_shortened(store, number, row, *own, scoring)
        if layer.is_last_reader:
            store.write(number, k, v)
        return output

    def _attend_exactly(self, call: AttentionCall, layer: HfLayer) -> torch.Tensor:
        visible = self._visible(call, layer.shape.sliding_window)
        scoring = Scoring(call.scale, None, call.soft_cap, call.sink_logits)
        return attend_exactly(call.query, call.key, call.value, visible, scoring)

    def _visible(self, call: AttentionCall, sliding_window: int | None) -> torch.Tensor:
        """Returns which keys each query sees. Padding sees itself, since an empty row gives NaN."""
        queries, keys, device = call.query.shape[2], call.key.shape[2], call.key.device
        if is_spelled_out(call.mask):
            visible = call.mask[..., -keys:]
        else:
            visible = self._usual_mask(queries, keys, sliding_window, device)
        return visible | causal_band(queries, keys, 1, device)

    def _usual_mask(
        self, queries: int, keys: int, sliding_window: int | None, device: torch.device
    ) -> torch.Tensor:
        band = causal_band(queries, keys, sliding_window or keys, device)
        return band if self._real is None else band & self._real[:, None, None, -keys:].to(device)

    def _is_usual(self, mask: torch.Tensor, sliding_window: int | None) -> bool:
        """Returns whether a mask says only what the kernels do anyway, as for plain text."""
        queries, keys = mask.shape[-2:]
        return bool((mask == self._usual_mask(queries, keys, sliding_window, mask.device)).all())

    def _ragged(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.transpose(1, 2).flatten(0, 1)
        if self._kept is not None:
            return rows[self._kept]
        return rows if rows.stride(-1) == 1 else rows.contiguous()

    def _padded(self, rows: torch.Tensor) -> torch.Tensor:
        if self._kept is not None:
            padded = rows.new_zeros(self._batch * self._tokens, *rows.shape[1:])
            rows = padded.index_copy_(0, self._kept.to(rows.device), rows)
        return rows.view(self._batch, self._tokens, *rows.shape[1:])
