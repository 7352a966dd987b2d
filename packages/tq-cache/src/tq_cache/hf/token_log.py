"""The token ids and positions that the model was fed, from which a lost window is recomputed."""

import torch

from tq_cache.hf.routing import DecoderInputs


class TokenLog:
    """Covers the columns since the last step that cannot be repeated from token ids alone.

    It keeps at most `max_columns` of them, or more until the next crop while the past is kept.
    `ids` and `positions` are int32 `[batch, columns]`, or None if there are no such columns.
    `positions` is also None while every step has left them to the model.
    """

    def __init__(self, max_columns: int) -> None:
        self._max_columns = max_columns
        self.ids: torch.Tensor | None = None
        self.positions: torch.Tensor | None = None

    @property
    def columns(self) -> int:
        return 0 if self.ids is None else self.ids.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.ids, self.positions) if x is not None)

    def append(self, inputs: DecoderInputs, keep_past: bool) -> None:
        ids, positions = inputs.input_ids, inputs.position_ids
        if ids is None or not self._max_columns or (positions is not None and positions.ndim != 2):
            self.ids = self.positions = None
            return
        if (positions is None) != (self.positions is None):
            self.ids = self.positions = None
        self.ids = _joined(self.ids, ids)
        if positions is not None:
            self.positions = _joined(self.positions, positions.expand_as(ids))
        if not keep_past and self.columns > self._max_columns:
            self.crop(0)

    def crop(self, columns: int) -> None:
        kept = max(0, self.columns - columns)
        self.ids, self.positions = (
            x[:, :kept][:, -self._max_columns :].clone() if x is not None and kept else None
            for x in (self.ids, self.positions)
        )

    def select(self, rows: list[int]) -> None:
        self.ids, self.positions = (
            None if x is None else x[rows] for x in (self.ids, self.positions)
        )


def _joined(old: torch.Tensor | None, new: torch.Tensor) -> torch.Tensor:
    new = new.to(torch.int32, copy=True)
    return new if old is None else torch.cat([old.to(new.device), new], 1)
