"""The cache object that transformers sees."""

import contextlib
import copy
import itertools
import logging
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Cache, DynamicCache, PreTrainedModel

from tq_cache.capture.rope import rope_parameters
from tq_cache.capture.text import CalibrationText, own_text_digest
from tq_cache.errors import UsageError
from tq_cache.hf.calibration import calibrated_positions, model_record, prepare
from tq_cache.hf.contents import CacheContents
from tq_cache.hf.generation import keep_cache_when_rope_switches
from tq_cache.hf.layers import wrong_model
from tq_cache.hf.refill import refill_window
from tq_cache.hf.routing import Attend, DecoderInputs, RoutedCache, install, watch_own_calls
from tq_cache.hf.saving import SavedCache, write_cache
from tq_cache.hf.step import ForwardStep
from tq_cache.hf.survey import HfLayer, find_decoder, layer_devices
from tq_cache.presets import Preset, get_preset
from tq_core.storage import StrPath

logger = logging.getLogger(__name__)


class TurboQuantCache(Cache, RoutedCache):
    """A compressed KV cache for `model`, to pass to it in place of a `DynamicCache`.

    The first cache of a model calibrates it, unless `profile` names a saved profile. `text` is a
    sample of your own inputs, to calibrate on beside the bundled text. `tokenizer` is needed only
    if there is none at the model's `name_or_path`. `options` replace the preset's settings:
    `key_bits`, `value_bits`, `window`, `sinks` and `skip_layers`.
    Raises `ValueError` for an unsupported model.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        preset: str = "tq4",
        *,
        profile: StrPath | None = None,
        text: str | None = None,
        tokenizer: Any = None,
        **options: Any,
    ) -> None:
        self._start(
            model, get_preset(preset, **options), profile, CalibrationText.of(text), tokenizer
        )

    def _start(
        self,
        model: PreTrainedModel,
        preset: Preset,
        profile: StrPath | None,
        text: CalibrationText,
        tokenizer: Any,
    ) -> None:
        self.preset, self._text, decoder = preset, text, find_decoder(model)
        self._tokenizer = model.name_or_path if tokenizer is None else tokenizer
        attention, self.profile, self._codecs = prepare(
            decoder, self.preset, profile, self._tokenizer, text
        )
        if text.own and text.own_digest != own_text_digest(self.profile.identity):
            raise UsageError(f"{profile} was not calibrated on this text; omit profile= or text=")
        self._bind(model, attention)
        self._windows = {layer.source: layer.shape.sliding_window for layer in attention}
        self._usual_layers = DynamicCache(config=decoder.config).layers
        self._step: ForwardStep | None = None
        super().__init__(layers=[])
        self.reset()

    def reset(self) -> None:
        self._contents = CacheContents(self._windows, self._codecs, self.preset, self._usual_layers)
        self.layers = self._contents.layers

    def save(self, path: StrPath) -> None:
        """Writes the cached sequences to a safetensors file, which `load` reads."""
        self._contents.check_intact()
        write_cache(path, self._contents, self.preset, self.profile.identity, self._codecs)

    @classmethod
    def load(
        cls,
        path: StrPath,
        model: PreTrainedModel,
        *,
        profile: StrPath | None = None,
        text: str | None = None,
        tokenizer: Any = None,
    ) -> "TurboQuantCache":
        """Loads a saved cache onto the model's devices, with the keywords that it was made with.

        Raises `ValueError` if the file is damaged, or was made with another model or profile.
        """
        saved, decoder = SavedCache.read(path), find_decoder(model)
        saved.check_model(model_record(decoder).identity)
        calibration_text = CalibrationText.of(text).with_bundled_files_of(saved.identity)
        if profile is None:
            saved.check_text(calibration_text)
        preset = get_preset(saved.header["preset"], **saved.header["options"])
        cache = cls.__new__(cls)
        cache._start(model, preset, profile, calibration_text, tokenizer)
        cache._cover_positions(decoder, calibrated_positions(saved.identity))
        saved.check_codecs(cache._codecs)
        saved.restore(cache._contents, layer_devices(decoder, cache._attention, len(cache.layers)))
        return cache

    @property
    def nbytes(self) -> int:
        """Counts the cache's pages, exact tokens, recurrent states, padding and token ids."""
        return self._contents.nbytes

    @property
    def profile_nbytes(self) -> int:
        """Counts the profile and the matrices made from it, which all caches of the model share."""
        expansions = sum(layer.expansion.nbytes for layer in self._attention if layer.expansion)
        return self.profile.nbytes + sum(x.nbytes for x in self._codecs.values()) + expansions

    @property
    def batch_size(self) -> int:
        return self._contents.batch_size or -1

    def __bool__(self) -> bool:
        """An empty cache is false, like `DynamicCache()`.

        Phi-3 would drop a true one for a long prompt.
        """
        return self.get_seq_length() > 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._contents.padding.length

    def _bind(self, model: PreTrainedModel, attention: list[HfLayer]) -> None:
        decoder = find_decoder(model)
        # MLA layers hold views of the weights, which must not outlive the model.
        self._binding = weakref.WeakKeyDictionary({decoder: attention})
        watch_own_calls(model)
        keep_cache_when_rope_switches(model, decoder)

    @property
    def _attention(self) -> list[HfLayer]:
        return next(self._binding.values(), [])

    def decoder_for(self, model: PreTrainedModel) -> PreTrainedModel:
        """A cache that was unpickled, or has outlived its model, takes the next one that fits."""
        if not self._binding:
            record = model_record(find_decoder(model))
            if difference := self.profile.identity.difference(record.identity):
                raise ValueError(f"this TurboQuantCache is not this model's: {difference}")
            self._bind(model, record.layers)
        return next(self._binding.keys())

    @contextlib.contextmanager
    def step(self, decoder: PreTrainedModel, inputs: DecoderInputs) -> Iterator[Attend]:
        contents, given = self._contents, inputs.position_ids
        contents.check_intact()
        end = contents.padding.length + inputs.tokens if given is None else int(given.max()) + 1
        self._cover_positions(decoder, end)
        if contents.was_cropped:
            contents.was_cropped = False
            refill_window(decoder, self, contents, self.preset.window)
        step = ForwardStep(self._attention, contents.stores, contents.exact, contents.padding)
        step.begin(inputs.batch, inputs.tokens, inputs.attention_mask, contents.keeps_past())
        # Exact layers replace their tensors rather than change them, so shallow copies undo a step.
        before = {number: copy.copy(layer) for number, layer in contents.exact.items()}
        try:
            self._step = step
            yield step.attend
            step.commit()
            contents.log.append(inputs, contents.keeps_past())
        except BaseException:
            contents.exact, contents.is_spoiled = before, bool(contents.recurrent)
            raise
        finally:
            self._step = None

    def _cover_positions(self, decoder: PreTrainedModel, positions: int) -> None:
        """Keys that RoPE turns further than it did in calibration need a wider profile."""
        covered = calibrated_positions(self.profile.identity)
        if positions <= covered or not rope_parameters(decoder.config):
            return
        if own_text_digest(self.profile.identity) and not self._text.own:
            logger.warning(
                "The cache has passed the %d positions of its profile, and is calibrated again "
                "without your text. Pass text= beside profile= to keep it.",
                covered,
            )
        _, profile, codecs = prepare(
            decoder, self.preset, None, self._tokenizer, self._text, positions
        )
        self._contents.is_spoiled = True
        for store in self._contents.stores.values():
            store.recode(codecs)
        self.profile, self._codecs, self._contents.is_spoiled = profile, codecs, False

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
        if (exact := self._contents.exact.get(layer_idx)) is not None:
            key_states, value_states = exact.update(key_states, value_states)
        self._step.new_tokens[layer_idx] = key_states, value_states
        return key_states, value_states

    def crop(self, tokens_to_remove: int) -> None:
        """Raises `ValueError`, and changes nothing, if some layer cannot go back that far."""
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes a negative count of tokens, not {tokens_to_remove}")
        contents, length = self._contents, self.get_seq_length()
        columns, keeps_past = min(-int(tokens_to_remove), length), contents.keeps_past()
        if not length or (not columns and not keeps_past):
            return
        if columns == length and not keeps_past:
            self.reset()
            return
        if not contents.can_crop(columns):
            raise ValueError(
                f"cannot crop {columns} tokens: a sliding-window or recurrent layer no longer "
                "holds what came before them. Call activate_past_recording() before feeding "
                "tokens that may be cropped, or keep a copy.deepcopy of the cache."
            )
        contents.crop(columns)
        contents.was_cropped = True

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.get_seq_length():
            rows = torch.arange(self.batch_size, device="cpu")
            self._contents.select(rows[torch.as_tensor(indices, device="cpu")])

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = torch.arange(self._contents.batch_size, device="cpu")
        self.batch_select_indices(rows.repeat_interleave(repeats))

    def __deepcopy__(self, memo: dict[int, Any]) -> "TurboQuantCache":
        """A copy lets a prompt be reused. It shares the profile and the codecs."""
        codecs = itertools.chain(*self._codecs.values())
        shared = self._binding, self._tokenizer, self.profile, self._codecs, *codecs
        memo.update({id(x): x for x in shared})
        clone = object.__new__(type(self))
        clone.__dict__ = copy.deepcopy(self.__dict__, memo)
        return clone

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the profile and the codecs, and not the model."""
        return {name: value for name, value in vars(self).items() if name != "_binding"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        install()
        self.__dict__ = state | {"_binding": weakref.WeakKeyDictionary()}
