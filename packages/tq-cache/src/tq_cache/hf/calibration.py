"""A transformers model's profile and codecs, worked out once and shared by all its caches."""

import contextlib
import logging
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel

from tq_cache.capture.calibration import cached_profile
from tq_cache.capture.identity import Identity
from tq_cache.capture.profile import Profile
from tq_cache.capture.recorder import OutputMap, Recorder, output_projection
from tq_cache.capture.rope import max_positions, unscaled_positions
from tq_cache.capture.sample import PASSAGE_TOKENS, Encoder, calibration_sample
from tq_cache.capture.text import CalibrationText
from tq_cache.hf.replica import replicate
from tq_cache.hf.routing import AttentionCall, UnsupportedError
from tq_cache.hf.survey import HfLayer, NewTokens, input_device, survey, watch
from tq_cache.hf.weights import decoder_identity, weight_addresses
from tq_cache.presets import Preset
from tq_cache.store.codecs import LayerCodecs, fit_codecs
from tq_cache.store.sequences import saves_memory
from tq_core.precision import without_autocast
from tq_core.storage import StrPath
from tq_kernels import Scoring, check_device

logger = logging.getLogger(__name__)

_POSITIONS = "calibrated_positions"
"""Under this setting a profile records how many positions it covers."""


@dataclass
class ModelRecord:
    """Remembers a decoder's calibration until its weights, adapters or settings change or move."""

    identity: Identity
    addresses: list[int]
    layers: list[HfLayer]
    profiles: dict[object, Profile] = field(default_factory=dict)
    codecs: dict[tuple[Profile, Preset], dict[int, LayerCodecs]] = field(default_factory=dict)


_records: weakref.WeakKeyDictionary[torch.nn.Module, ModelRecord] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _default_torch_settings() -> Iterator[None]:
    """All caches of a model share what is made here, so one caller's settings must not shape it."""
    with without_autocast(), torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        yield


@_default_torch_settings()
def model_record(decoder: PreTrainedModel) -> ModelRecord:
    """Raises `UnsupportedError`."""
    record = _records.get(decoder)
    identity, addresses = decoder_identity(decoder), weight_addresses(decoder)
    if (
        record is None
        or (record.identity, record.addresses) != (identity, addresses)
        or not all(x.expansion.is_current(decoder) for x in record.layers if x.expansion)
    ):
        record = _records[decoder] = ModelRecord(identity, addresses, survey(decoder))
    return record


@_default_torch_settings()
def prepare(
    decoder: PreTrainedModel,
    preset: Preset,
    path: StrPath | None,
    tokenizer: Any,
    text: CalibrationText,
    positions: int = 0,
) -> tuple[list[HfLayer], Profile, dict[int, LayerCodecs]]:
    """Returns the attention layers, the profile, and the codecs, each on its layer's device.

    `tokenizer` is a tokenizer, or the name or path of a model that may have one. Calibration
    covers the positions that the model is configured for, doubled until they reach `positions`.
    """
    record = model_record(decoder)
    preset = _skip_short_windows(preset, record.layers)
    covered = max_positions(decoder.config) or PASSAGE_TOKENS
    while covered < positions:
        covered *= 2
    calibration = covered, isinstance(tokenizer, str), text
    source = calibration if path is None else (str(path), _modified(path))
    if source not in record.profiles:
        record.profiles[source] = (
            _calibrate(decoder, record, tokenizer, text, covered)
            if path is None
            else Profile.load(path, record.identity)
        )
    profile = record.profiles[source]
    if (profile, preset) not in record.codecs:
        devices = {layer.source: layer.device for layer in record.layers}
        for device in set(devices.values()):
            check_device(device)
        sliding = {layer.source for layer in record.layers if layer.shape.sliding_window}
        latent = record.layers[0].shape.is_mla
        fitted = fit_codecs(profile, preset, latent, sliding=sliding, use_disk=True)
        record.codecs[profile, preset] = {n: codecs.to(devices[n]) for n, codecs in fitted.items()}
    return record.layers, profile, record.codecs[profile, preset]


def calibrated_positions(profile: Identity) -> int:
    """A profile that does not record them covers the limit in its config, without scaling."""
    config = profile.config
    return config.get(_POSITIONS) or config.get("max_position_embeddings") or PASSAGE_TOKENS


def _skip_short_windows(preset: Preset, layers: list[HfLayer]) -> Preset:
    short = {
        layer.source: layer.shape.sliding_window
        for layer in layers
        if layer.shape.sliding_window and not saves_memory(layer.shape, preset)
    }
    if all(layer.source in short for layer in layers):
        raise UnsupportedError(
            f"a model whose layers all see at most {max(short.values())} tokens: with "
            f"window={preset.window}, compressing so short a sliding window saves nothing"
        )
    return replace(preset, skip_layers=(*preset.skip_layers, *short))


def _modified(path: StrPath) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _encoder(tokenizer: Any) -> Encoder | None:
    if isinstance(tokenizer, str):
        name, tokenizer = tokenizer, None
        if name:
            with contextlib.suppress(OSError, ValueError):
                tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if tokenizer is None or not tokenizer.encode("text", add_special_tokens=False):
        logger.warning(
            "The model has no tokenizer beside it, so TurboQuant calibrates on random tokens, "
            "which is a little less exact. Pass tokenizer= to TurboQuantCache."
        )
        return None
    return lambda text: tokenizer.encode(text, verbose=False)


def _calibrate(
    decoder: PreTrainedModel,
    record: ModelRecord,
    tokenizer: Any,
    text: CalibrationText,
    positions: int,
) -> Profile:
    replica, config = replicate(decoder), decoder.config

    def run(ids: torch.Tensor, positions: torch.Tensor, recorder: Recorder) -> None:
        pending = iter(record.layers)

        def attend(call: AttentionCall, new_tokens: NewTokens) -> torch.Tensor:
            layer = next(pending)
            pair = layer.take(new_tokens)
            window = layer.shape.sliding_window
            scoring = Scoring(call.scale, window, call.soft_cap, call.sink_logits)
            expansion = None if layer.expansion is None else layer.expansion.values
            output_map = OutputMap(output_projection(call.module), expansion)
            operands = layer.operands(call.query, *(x.to(call.query.device) for x in pair))
            output = recorder.attend(layer, scoring, output_map, *operands)
            return layer.result(output.transpose(1, 2).contiguous())

        watch(replica, ids, positions, attend)

    # Gemma 3n's last tokens have no per-layer embedding.
    per_layer = getattr(config, "vocab_size_per_layer_input", None) or config.vocab_size
    encode = _encoder(tokenizer)
    vocab_size = config.vocab_size if encode else min(config.vocab_size, per_layer)
    sample = calibration_sample(encode, vocab_size, positions, unscaled_positions(config), text)
    identity = replace(record.identity, config=record.identity.config | {_POSITIONS: positions})
    profile, origin = cached_profile(text.recorded_in(identity), sample, run, input_device(decoder))
    logger.info("TurboQuant profile: %s", origin)
    return profile
