"""A transformers model's profile and codecs, worked out once and shared by all its caches."""

import contextlib
import logging
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel

from tq_cache.calibration import cached_profile
from tq_cache.capture import Recorder, Site, output_projection
from tq_cache.codecs import LayerCodecs, fit_codecs
from tq_cache.hf.routing import Call, UnsupportedError
from tq_cache.hf.survey import Attention, Offers, survey, watch
from tq_cache.identity import Identity, relevant_settings
from tq_cache.presets import Preset
from tq_cache.profile import Profile, ProfileError
from tq_cache.sample import PASSAGE_TOKENS, Encoder, calibration_sample
from tq_cache.store import saves_memory
from tq_core.storage import StrPath
from tq_kernels import Scoring, check_device

logger = logging.getLogger(__name__)


@dataclass
class _Known:
    """What is remembered of a decoder for as long as its `state` stays the same."""

    state: object
    layers: list[Attention]
    identity: Identity
    profiles: dict[object, Profile] = field(default_factory=dict)
    codecs: dict[tuple[Profile, Preset], dict[int, LayerCodecs]] = field(default_factory=dict)


_known: weakref.WeakKeyDictionary[torch.nn.Module, _Known] = weakref.WeakKeyDictionary()


def prepare(
    model: PreTrainedModel, preset: Preset, path: StrPath | None, tokenizer: Any
) -> tuple[list[Attention], Profile, dict[int, LayerCodecs]]:
    """The attention layers, the profile, and the compressed layers' codecs on their devices."""
    known = _recall(model)
    preset = _skip_short_windows(preset, known.layers)
    source = (str(path), _modified(path)) if path is not None else tokenizer is None
    if source not in known.profiles:
        known.profiles[source] = (
            _calibrate(model, known, tokenizer) if path is None else _load(path, model, known)
        )
    profile = known.profiles[source]
    if (profile, preset) not in known.codecs:
        devices = {layer.source: layer.device for layer in known.layers}
        for device in set(devices.values()):
            check_device(device)
        sliding = {layer.source for layer in known.layers if layer.sliding_window}
        latent = known.layers[0].expansion is not None
        fitted = fit_codecs(profile, preset, latent, sliding=sliding)
        known.codecs[profile, preset] = {n: codecs.to(devices[n]) for n, codecs in fitted.items()}
    return known.layers, profile, known.codecs[profile, preset]


def _skip_short_windows(preset: Preset, layers: list[Attention]) -> Preset:
    short = {
        layer.source: layer.sliding_window
        for layer in layers
        if layer.sliding_window and not saves_memory(layer.sliding_window, layer.token_dim, preset)
    }
    if all(layer.source in short for layer in layers):
        raise UnsupportedError(
            f"a model whose layers all see at most {max(short.values())} tokens: with "
            f"window={preset.window}, compressing so short a sliding window saves nothing"
        )
    return replace(preset, skip_layers=(*preset.skip_layers, *short))


def _load(path: StrPath, model: PreTrainedModel, known: _Known) -> Profile:
    try:
        return Profile.load(path, known.identity)
    except ProfileError:
        # A profile may be keyed to the parameters alone, without the packed weights.
        parameters = _plain(model.get_decoder().parameters())
        return Profile.load(path, Identity.of(parameters, known.identity.config))


def _modified(path: StrPath) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _recall(model: PreTrainedModel) -> _Known:
    decoder = model.get_decoder()
    if not isinstance(decoder, PreTrainedModel):
        raise UnsupportedError(f"{type(model).__name__}, whose attention cannot be replaced")
    settings = relevant_settings(decoder.config.to_dict())
    weights = list(_plain([*decoder.parameters(), *_packed_weights(decoder)]))
    state = settings, [(w.data_ptr(), w.dtype, w.is_inference() or w._version) for w in weights]
    known = _known.get(decoder)
    if (
        known is None
        or known.state != state
        or not all(layer.expansion.is_current() for layer in known.layers if layer.expansion)
    ):
        known = _known[decoder] = _Known(state, survey(model), Identity.of(weights, settings))
    return known


def _packed_weights(decoder: torch.nn.Module) -> Iterator[torch.Tensor]:
    """AWQ and GPTQ layers keep their codes and scales in buffers, and have no `weight`."""
    for module in decoder.modules():
        if hasattr(module, "in_features"):
            yield from module.buffers(recurse=False)


def _plain(weights: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Some quantized weights are tensor subclasses that wrap their codes and scales."""
    for weight in weights:
        if hasattr(weight, "__tensor_flatten__"):
            parts = (getattr(weight, name) for name in weight.__tensor_flatten__()[0])
            yield from _plain(part for part in parts if isinstance(part, torch.Tensor))
        else:
            yield weight


def _encoder(model: PreTrainedModel, tokenizer: Any) -> Encoder | None:
    if tokenizer is None and model.name_or_path:
        with contextlib.suppress(OSError, ValueError):
            tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    if tokenizer is None or not tokenizer.encode("text", add_special_tokens=False):
        logger.warning(
            "The model has no tokenizer beside it, so TurboQuant calibrates on random tokens, "
            "which is a little less exact. Pass tokenizer= to TurboQuantCache."
        )
        return None
    return lambda text: tokenizer.encode(text, verbose=False)


def _calibrate(model: PreTrainedModel, known: _Known, tokenizer: Any) -> Profile:
    decoder = model.get_decoder()
    config = decoder.config

    def run(ids: torch.Tensor, positions: torch.Tensor, recorder: Recorder) -> None:
        pending = iter(known.layers)

        def attend(call: Call, offers: Offers) -> torch.Tensor:
            layer = next(pending)
            offer = layer.take(offers)
            site = Site(
                layer.number,
                Scoring(call.scale, layer.sliding_window, call.soft_cap, call.sink_logits),
                output_projection(call.module),
                None if layer.expansion is None else layer.expansion.values,
                None if layer.source == layer.number else layer.source,
            )
            operands = layer.operands(call.query, *(x.to(call.query.device) for x in offer))
            return layer.result(recorder.attend(site, *operands).transpose(1, 2).contiguous())

        watch(decoder, ids, positions, attend)

    # Gemma 3n's last tokens have no per-layer embedding.
    per_layer = getattr(config, "vocab_size_per_layer_input", None) or config.vocab_size
    max_positions = getattr(config, "max_position_embeddings", None) or PASSAGE_TOKENS
    encode = _encoder(model, tokenizer)
    sample = calibration_sample(
        encode, config.vocab_size if encode else min(config.vocab_size, per_layer), max_positions
    )
    profile, origin = cached_profile(known.identity, sample, run, model.device)
    logger.info("TurboQuant profile: %s", origin)
    return profile
