"""The cache object that transformers sees."""

import contextlib
import copy
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin, DynamicLayer

from tq_cache.hf.calibration import prepare
from tq_cache.hf.routing import Attend, RoutedCache, unsupported, wrap_forward
from tq_cache.hf.step import Padding, Step
from tq_cache.presets import get_preset
from tq_cache.store import Store
from tq_core.storage import StrPath


class TurboQuantCache(Cache, RoutedCache):
    """A compressed KV cache for `model`, to pass as `past_key_values`.

    The first cache of a model calibrates it, unless `profile` names a saved profile. `tokenizer`
    is needed only if there is none at the model's `name_or_path`. `options` replace the preset's
    settings: `key_bits`, `value_bits`, `window`, `sinks` and `skip_layers`.
    Raises `ValueError` for an unsupported model.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        preset: str = "tq4",
        *,
        profile: StrPath | None = None,
        tokenizer: Any = None,
        **options: Any,
    ) -> None:
        self.preset = get_preset(preset, **options)
        self.profile, self._codecs = prepare(model, self.preset, profile, tokenizer)
        self._decoder = weakref.ref(model.get_decoder())
        self._padding, self._store = Padding(), Store(self._codecs, self.preset)
        self._step: Step | None = None
        self._skipped = {number: DynamicLayer() for number in self.preset.skip_layers}
        layers = [self._skipped.get(n) or _Layer(self._padding) for n in self.profile.layers]
        super().__init__(layers=layers)
        wrap_forward(model.get_decoder())

    @property
    def nbytes(self) -> int:
        """All that this cache holds: codes, scales, spare room, exact tokens and padding marks."""
        exact = (x for s in self._skipped.values() if s.is_initialized for x in (s.keys, s.values))
        held = sum(tensor.untyped_storage().nbytes() for tensor in exact)
        return self._store.nbytes + self._padding.nbytes + held

    @property
    def profile_nbytes(self) -> int:
        """The profile and the matrices made from it, which all caches of the model share."""
        return self.profile.nbytes + sum(layer.nbytes for layer in self._codecs.values())

    @property
    def batch_size(self) -> int:
        return len(self._store.lengths) or -1

    @contextlib.contextmanager
    def step(self, decoder: torch.nn.Module, attention_mask: Any) -> Iterator[Attend]:
        if decoder is not self._decoder():
            raise _wrong_model()
        step = self._step = Step(self._store, self._padding, attention_mask, self._skipped.keys())
        try:
            yield step.attend
            if step.layers_done != len(self.layers):
                raise unsupported("a forward pass that leaves out layers")
            step.commit()
        finally:
            self._step = None
            self._trim_skipped()

    def _trim_skipped(self) -> None:
        for layer in self._skipped.values():
            if not self._padding.length:
                layer.reset()
            elif excess := layer.get_seq_length() - self._padding.length:
                layer.crop(-excess)

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *_: Any,
        **__: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A compressed layer gets only the new tokens back: attention reads and stores the rest."""
        if self._step is None:
            raise _wrong_model()
        if layer_idx in self._skipped:
            key_states, value_states = self._skipped[layer_idx].update(key_states, value_states)
        self._step.offered = key_states
        return key_states, value_states

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes a negative count of tokens, not {tokens_to_remove}")
        self._store.crop(self._padding.crop(-int(tokens_to_remove), len(self._store.lengths)))
        self._trim_skipped()

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._padding.length:
            rows = torch.arange(self.batch_size)[torch.as_tensor(indices).cpu()].tolist()
            self._store.select(rows)
            self._padding.select(rows)
            for layer in self._skipped.values():
                layer.batch_select_indices(rows)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._store.lengths)).repeat_interleave(repeats))

    def reset(self) -> None:
        self._padding.crop(self._padding.length, 0)
        self._store = Store(self._codecs, self.preset)
        self._trim_skipped()

    def __deepcopy__(self, memo: dict[int, Any]) -> "TurboQuantCache":
        """For reusing a prompt. Copies share the profile and the codecs."""
        shared = [self.profile, self._codecs, *itertools.chain(*self._codecs.values())]
        memo.update({id(x): x for x in shared})
        clone = copy.copy(self)
        clone.__dict__ = copy.deepcopy(self.__dict__, memo)
        return clone


def _wrong_model() -> ValueError:
    return ValueError(
        "a TurboQuantCache works only in an uncompiled forward pass of the model it was made for"
    )


class _Layer(CacheLayerMixin):
    """Answers transformers' questions about a layer. The contents are in the cache's `Store`."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, padding: Padding) -> None:
        super().__init__()
        self._padding = padding

    def get_seq_length(self) -> int:
        return self._padding.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._padding.length + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise _wrong_model()

    lazy_initialization = update
