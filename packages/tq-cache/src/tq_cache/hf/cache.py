"""The cache object that transformers sees."""

import contextlib
import copy
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Cache, DynamicCache, PreTrainedModel

from tq_cache.hf.calibration import calibrated_positions, prepare
from tq_cache.hf.generation import keep_cache_when_rope_switches
from tq_cache.hf.layers import (
    attention_layer,
    can_crop,
    exact_layer,
    held_tensors,
    is_recurrent,
    wrong_model,
)
from tq_cache.hf.padding import Padding
from tq_cache.hf.rope import rope_parameters
from tq_cache.hf.routing import Attend, Inputs, RoutedCache
from tq_cache.hf.step import Step
from tq_cache.hf.survey import Attention, find_decoder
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
        decoder = find_decoder(model)
        self._tokenizer = model.name_or_path if tokenizer is None else tokenizer
        attention, self.profile, self._codecs = prepare(
            decoder, self.preset, profile, self._tokenizer
        )
        # MLA layers hold views of the weights, which must not outlive the model.
        self._binding = weakref.WeakKeyDictionary({decoder: attention})
        self._windows = {layer.source: layer.sliding_window for layer in attention}
        self._usual_layers = DynamicCache(config=decoder.config).layers
        self._step: Step | None = None
        super().__init__(layers=[])
        self.reset()
        keep_cache_when_rope_switches(model, decoder)

    @property
    def _attention(self) -> list[Attention]:
        return next(self._binding.values(), [])

    def decoder_for(self, model: PreTrainedModel) -> PreTrainedModel:
        if not self._binding:
            raise wrong_model()
        return next(self._binding.keys())

    def reset(self) -> None:
        windows = self._windows
        self._padding, self._is_spoiled = Padding(), False
        self._exact = {n: exact_layer(w) for n, w in windows.items() if n not in self._codecs}
        self._stores = {
            window: Store(self._codecs, self.preset, window)
            for window in dict.fromkeys(windows[number] for number in self._codecs)
        }
        self.layers = [
            attention_layer(usual, self._padding, windows[n])
            if n in windows
            else copy.deepcopy(usual)
            for n, usual in enumerate(self._usual_layers)
        ]
        self._recurrent = list(filter(is_recurrent, self.layers))

    @property
    def nbytes(self) -> int:
        """All that this cache holds: pages, exact tokens, recurrent states and padding marks."""
        held = itertools.chain(*map(held_tensors, (*self._exact.values(), *self._recurrent)))
        stored = sum(store.nbytes for store in self._stores.values())
        return stored + self._padding.nbytes + sum(x.untyped_storage().nbytes() for x in held)

    @property
    def profile_nbytes(self) -> int:
        """The profile and the matrices made from it, which all caches of the model share."""
        expansions = sum(layer.expansion.nbytes for layer in self._attention if layer.expansion)
        return self.profile.nbytes + sum(x.nbytes for x in self._codecs.values()) + expansions

    @property
    def batch_size(self) -> int:
        return len(next(iter(self._stores.values())).lengths) or -1

    def __bool__(self) -> bool:
        """False while empty, as a `DynamicCache()` is, or Phi-3 would drop it for a long prompt."""
        return self._padding.length > 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._padding.length

    @contextlib.contextmanager
    def step(self, decoder: PreTrainedModel, inputs: Inputs) -> Iterator[Attend]:
        if self._is_spoiled:
            raise ValueError("an interrupted step left the cache half changed; reset the cache")
        self._cover_positions(decoder, inputs)
        step = Step(self._attention, self._stores, self._exact, self._padding)
        step.begin(inputs.batch, inputs.tokens, inputs.attention_mask, self._keeps_past())
        # Exact layers replace their tensors rather than change them, so shallow copies undo a step.
        before = {number: copy.copy(layer) for number, layer in self._exact.items()}
        try:
            self._step = step
            yield step.attend
            step.commit()
        except BaseException:
            self._exact, self._is_spoiled = before, bool(self._recurrent)
            raise
        finally:
            self._step = None

    def _cover_positions(self, decoder: PreTrainedModel, inputs: Inputs) -> None:
        """Keys that RoPE has turned further than in calibration need a wider profile."""
        if not rope_parameters(decoder.config):
            return
        given = inputs.position_ids
        positions = self._padding.length + inputs.tokens if given is None else int(given.max()) + 1
        if positions > calibrated_positions(self.profile):
            _, profile, codecs = prepare(decoder, self.preset, None, self._tokenizer, positions)
            self._is_spoiled = True
            for store in self._stores.values():
                store.recode(codecs)
            self.profile, self._codecs, self._is_spoiled = profile, codecs, False

    def _keeps_past(self) -> bool:
        """transformers turns recording on and off in `layers`, which the exact ones follow."""
        keeps_past = self.layers[min(self._windows)].record_past
        for layer in self._exact.values():
            layer.record_past = keeps_past
        return keeps_past

    @torch.compiler.disable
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
            raise wrong_model()
        if layer_idx in self._exact:
            key_states, value_states = self._exact[layer_idx].update(key_states, value_states)
        self._step.offers[layer_idx] = key_states, value_states
        return key_states, value_states

    def crop(self, tokens_to_remove: int) -> None:
        """Raises `ValueError`, and changes nothing, if some layer cannot go back that far."""
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes a negative count of tokens, not {tokens_to_remove}")
        if not (length := self._padding.length):
            return
        columns = min(-int(tokens_to_remove), length)
        counts, keeps_past = self._padding.real_counts(columns, self.batch_size), self._keeps_past()
        if not columns and not keeps_past:
            return
        if columns == length and not keeps_past:
            self.reset()
            return
        others = [*filter(held_tensors, self._recurrent), *self._exact.values()]
        if not (
            all(store.can_crop(counts) for store in self._stores.values())
            and all(can_crop(layer, columns, length) for layer in others)
        ):
            raise ValueError(
                f"cannot crop {columns} tokens: a sliding-window or recurrent layer no longer "
                "holds what came before them. Call activate_past_recording() before feeding "
                "tokens that may be cropped, or keep a copy.deepcopy of the cache."
            )
        for layer in others:
            layer.crop(-columns)
        for store in self._stores.values():
            store.crop(counts)
        self._padding.crop(columns)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._padding.length:
            rows = torch.arange(self.batch_size)[torch.as_tensor(indices).cpu()]
            self._padding.select(rows.tolist())
            for store in self._stores.values():
                store.select(rows.tolist())
            for layer in *self._exact.values(), *self._recurrent:
                layer.reorder_cache(rows)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(max(0, self.batch_size)).repeat_interleave(repeats))

    def __deepcopy__(self, memo: dict[int, Any]) -> "TurboQuantCache":
        """For reusing a prompt. Copies share the profile and the codecs."""
        codecs = itertools.chain(*self._codecs.values())
        shared = self._binding, self._tokenizer, self.profile, self._codecs, *codecs
        memo.update({id(x): x for x in shared})
        clone = copy.copy(self)
        clone.__dict__ = copy.deepcopy(self.__dict__, memo)
        return clone
