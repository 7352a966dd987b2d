"""Everything that a cache holds about its sequences, across all kinds of layer."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tq_cache.hf.layers import attention_layer, can_crop, exact_layer, held_tensors, is_recurrent
from tq_cache.hf.padding import Padding
from tq_cache.hf.token_log import TokenLog
from tq_cache.presets import Preset
from tq_cache.store.codecs import LayerCodecs
from tq_cache.store.sequences import SequenceStore


class CacheContents:
    """Starts empty.

    `windows` has the sliding window, or None, of each layer with keys and values of its own. Those
    in `codecs` are compressed, in one store for each window, and the others are in `exact`.
    `usual_layers` are those of an empty `DynamicCache`, and `layers` stand in for them.
    """

    def __init__(
        self,
        windows: Mapping[int, int | None],
        codecs: Mapping[int, LayerCodecs],
        preset: Preset,
        usual_layers: Sequence[Any],
    ) -> None:
        self.padding = Padding()
        self.exact = {n: exact_layer(window) for n, window in windows.items() if n not in codecs}
        self.compressed: dict[int | None, list[int]] = {}
        for number in codecs:
            self.compressed.setdefault(windows[number], []).append(number)
        self.stores = {window: SequenceStore(codecs, preset, window) for window in self.compressed}
        self.layers = [
            attention_layer(usual, self.padding, windows[n])
            if n in windows
            else copy.deepcopy(usual)
            for n, usual in enumerate(usual_layers)
        ]
        self.recurrent = {n: layer for n, layer in enumerate(self.layers) if is_recurrent(layer)}
        # Tokens can be fed again only as far back as every layer can be cropped.
        reach = min(filter(None, windows.values()), default=2**31)
        self.log = TokenLog(0 if self.recurrent else reach)
        self._first_attention = self.layers[min(windows)]
        self.is_spoiled = False
        """This is true once an exception has left some layers changed and others not."""
        self.was_cropped = False
        """This is true if there has been a crop since the last step."""

    @property
    def nbytes(self) -> int:
        layers = *self.exact.values(), *self.recurrent.values()
        held = itertools.chain(*map(held_tensors, layers))
        parts: Sequence[Any] = *self.stores.values(), self.padding, self.log
        return sum(part.nbytes for part in parts) + sum(x.untyped_storage().nbytes() for x in held)

    @property
    def batch_size(self) -> int:
        return len(next(iter(self.stores.values())).lengths)

    def check_intact(self) -> None:
        if self.is_spoiled:
            raise ValueError("an interrupted step left the cache half changed; reset the cache")

    def keeps_past(self) -> bool:
        """transformers turns recording on and off in `layers`, which the exact ones follow."""
        keeps_past = self._first_attention.record_past
        for layer in self.exact.values():
            layer.record_past = keeps_past
        return keeps_past

    def can_crop(self, columns: int) -> bool:
        """Returns whether every layer still holds what came before the last `columns`."""
        self.keeps_past()
        counts = self.padding.real_counts(columns, self.batch_size)
        return all(store.can_crop(counts) for store in self.stores.values()) and all(
            can_crop(layer, columns, self.padding.length) for layer in self._uncompressed()
        )

    def crop(self, columns: int) -> None:
        """Removes the last `columns` from every layer. The caller must check `can_crop` first."""
        for layer in self._uncompressed():
            layer.crop(-columns)
        for store in self.stores.values():
            store.crop(self.padding.real_counts(columns, self.batch_size))
        self.padding.crop(columns)
        self.log.crop(columns)

    def select(self, rows: torch.Tensor) -> None:
        """Keeps the given rows, in that order; one may be named more than once."""
        parts: Sequence[Any] = *self.stores.values(), self.padding, self.log
        for part in parts:
            part.select(rows.tolist())
        for layer in *self.exact.values(), *self.recurrent.values():
            layer.reorder_cache(rows)

    def _uncompressed(self) -> list[Any]:
        return [*filter(held_tensors, self.recurrent.values()), *self.exact.values()]
