"""transformers counts a batch's columns, where the store counts each row's real tokens."""

from typing import Any

import torch

from tq_cache.hf.routing import UnsupportedError


class Padding:
    """Tracks how many columns transformers has fed in, and which of them were real tokens."""

    def __init__(self) -> None:
        self.length = 0
        self.real: torch.Tensor | None = None
        """This is bool `[batch, length]` on the CPU, or None while there has been no padding."""

    @property
    def nbytes(self) -> int:
        return 0 if self.real is None else self.real.nbytes

    def extended(self, mask: Any, batch: int, tokens: int) -> torch.Tensor | None:
        """Returns what `real` becomes after a step with this attention mask."""
        if mask is None:
            if self.real is None:
                return None
            return torch.nn.functional.pad(self.real, (0, tokens), value=True)
        if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
            raise UnsupportedError("masks other than 2-D ones that mark padding")
        if mask.shape != (shape := (batch, self.length + tokens)):
            raise ValueError(
                f"attention_mask must have shape {list(shape)}, for the cached tokens and the new "
                f"ones, not {list(mask.shape)}"
            )
        real = mask.to("cpu", torch.bool, copy=True)
        past = real[:, : self.length]
        if not (past.all() if self.real is None else torch.equal(past, self.real)):
            raise UnsupportedError("changing the attention mask of tokens that are already cached")
        return None if real.all() else real

    def real_counts(self, columns: int, batch: int) -> list[int]:
        """Returns how many real tokens each row has in its last `columns`."""
        if self.real is None:
            return [columns] * batch
        return self.real[:, self.length - columns :].sum(1).tolist()

    def columns_holding(self, tokens: int) -> int:
        """Returns how many last columns give each row `tokens` real tokens, or all it has."""
        if self.real is None:
            return min(tokens, self.length)
        counts = self.real.flip(1).cumsum(1)
        return int((counts < counts[:, -1:].clamp_max(tokens)).sum(1).max()) + 1

    def crop(self, columns: int) -> None:
        self.length -= columns
        if self.real is not None:
            self.real = self.real[:, : self.length] if self.length else None

    def select(self, rows: list[int]) -> None:
        if self.real is not None:
            self.real = self.real[rows]
