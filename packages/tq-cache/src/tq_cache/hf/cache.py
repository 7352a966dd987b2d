"""The cache object that transformers sees."""

import contextlib
import copy
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin

from tq_cache.hf.calibration import prepare
from tq_cache.hf.routing import Attend, RoutedCache, unsupported, wrap_forward
from tq_cache.hf.step import Padding, Step
from tq_cache.presets import get_preset
from tq_cache.profile import StrPath
from tq_cache.store import Store


class TurboQuantCache(Cache, RoutedCache):
    """A compressed KV cache for `model`, to pass as `past_key_values`.

    The first cache of a model calibrates it, unless `profile` names a saved profile. `tokenizer`
    is needed only if there is none at the model's `name_or_path`. `options` replace the preset's
    settings, such as `window` and `sinks`. Raises `ValueError` for an unsupported model.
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
        super().__init__(layers=[_Layer(self._padding) for _ in self.profile.layers])
        wrap_forward(model.get_decoder())

    @property
    def nbytes(self) -> int:
        """All that this cache holds: codes, scales, spare room, exact tokens and padding marks."""
        return self._store.nbytes + self._padding.nbytes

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
        step = self._step = Step(self._store, self._padding, attention_mask)
        try:
            yield step.attend
        finally:
            self._step = None
        if step.layers_done != len(self.layers):
            raise unsupported("a forward pass that skips layers")
        step.commit()

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns only the new tokens: attention itself reads the history and stores them."""
        if self._step is None:
            raise _wrong_model()
        self._step.offered = key_states
        return key_states, value_states

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes a negative count of tokens, not {tokens_to_remove}")
        self._store.crop(self._padding.crop(-int(tokens_to_remove), len(self._store.lengths)))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._padding.length:
            rows = torch.arange(self.batch_size)[torch.as_tensor(indices).cpu()].tolist()
            self._store.select(rows)
            self._padding.select(rows)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._store.lengths)).repeat_interleave(repeats))

    def reset(self) -> None:
        self._padding.crop(self._padding.length, 0)
        self._store = Store(self._codecs, self.preset)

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
