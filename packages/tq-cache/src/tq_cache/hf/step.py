"""One forward pass: from transformers' padded rows to the store's ragged sequences and back."""

from collections.abc import Container
from typing import Any, NoReturn

import torch
from torch.nn.functional import scaled_dot_product_attention

from tq_cache.hf.routing import unsupported
from tq_cache.store import Store


class Padding:
    """How many columns transformers has fed in, and which of them were real tokens."""

    def __init__(self) -> None:
        self.length = 0
        self.real: torch.Tensor | None = None
        """bool `[batch, length]` on the CPU; None while there has been no padding."""

    @property
    def nbytes(self) -> int:
        return 0 if self.real is None else self.real.nbytes

    def extended(self, mask: Any, batch: int, tokens: int) -> torch.Tensor | None:
        """What `real` becomes after a step with this attention mask."""
        if mask is None:
            if self.real is None:
                return None
            return torch.nn.functional.pad(self.real, (0, tokens), value=True)
        shape = (batch, self.length + tokens)
        if not isinstance(mask, torch.Tensor) or mask.shape != shape:
            given = list(mask.shape) if isinstance(mask, torch.Tensor) else type(mask).__name__
            raise ValueError(
                f"attention_mask must have shape {list(shape)}, for the cached tokens and the new "
                f"ones, not {given}"
            )
        real = mask.to("cpu", torch.bool, copy=True)
        past = real[:, : self.length]
        if not (past.all() if self.real is None else torch.equal(past, self.real)):
            raise unsupported("changing the attention mask of tokens that are already cached")
        return None if real.all() else real

    def crop(self, columns: int, batch: int) -> list[int]:
        """Drop the last columns, and return how many real tokens each row lost."""
        columns = min(columns, self.length)
        self.length -= columns
        if self.real is None:
            return [columns] * batch
        lost = self.real[:, self.length :].sum(1).tolist()
        self.real = self.real[:, : self.length] if self.length else None
        return lost

    def select(self, rows: list[int]) -> None:
        if self.real is not None:
            self.real = self.real[rows]


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, where it would otherwise leave out attention silently."""

    @staticmethod
    def forward(_: Any, output: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return output.clone()

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> NoReturn:
        raise unsupported("gradients")


class Step:
    def __init__(
        self, store: Store, padding: Padding, attention_mask: Any, skipped: Container[int]
    ) -> None:
        self._skipped = skipped
        self._store, self._padding, self._mask = store, padding, attention_mask
        self._real: torch.Tensor | None = None
        self._kept: torch.Tensor | None = None
        self._tokens = self.layers_done = 0
        self.offered: torch.Tensor | None = None
        """The keys that the current layer handed to the cache."""

    def attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        if key is not self.offered:
            raise unsupported("models that share cached keys between layers, or transform them")
        batch, heads, tokens, _ = query.shape
        if not self.layers_done:
            self._begin(batch, tokens)
        self.offered, self.layers_done = None, self.layers_done + 1
        if module.layer_idx in self._skipped:
            return self._attend_exactly(query, key, value, scale)
        # Under autocast RoPE may leave queries and keys wider than values.
        q, k, v = (self._ragged(x.detach().to(value.dtype)) for x in (query, key, value))
        output = self._store.attend(module.layer_idx, q, k, v, scale)
        if self._kept is not None:
            padded = output.new_zeros(batch * tokens, heads, output.shape[-1])
            output = padded.index_copy_(0, self._kept.to(output.device), output)
        if query.requires_grad or key.requires_grad or value.requires_grad:
            output = _NoGradient.apply(output, query, key, value)
        return output.view(batch, tokens, heads, -1)

    def commit(self) -> None:
        self._store.commit()
        self._padding.length += self._tokens
        self._padding.real = self._real

    def _begin(self, batch: int, tokens: int) -> None:
        self._tokens, counts = tokens, [tokens] * batch
        self._real = self._padding.extended(self._mask, batch, tokens)
        if self._real is not None and not (new := self._real[:, -tokens:]).all():
            self._kept, counts = new.flatten().nonzero()[:, 0], new.sum(1).tolist()
        self._store.begin(counts)

    def _attend_exactly(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """`key` and `value` hold the whole padded history. Padding attends to itself alone."""
        columns = torch.arange(key.shape[2], device=key.device)
        own = columns[-self._tokens :, None]
        visible = columns <= own
        if self._real is not None:
            visible = visible & (self._real.to(key.device)[:, None, None] | (columns == own))
        output = scaled_dot_product_attention(
            query, key, value, visible, scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2)

    def _ragged(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.transpose(1, 2).flatten(0, 1)
        return rows if self._kept is None else rows[self._kept]
