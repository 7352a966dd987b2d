"""A transformers model's profile and codecs, worked out once and shared by all its caches."""

import contextlib
import logging
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel

from tq_cache.calibration import cached_profile
from tq_cache.capture import Recorder, Site, output_projection
from tq_cache.codecs import LayerCodecs, fit_codecs
from tq_cache.hf.routing import routed, unsupported
from tq_cache.identity import Identity, relevant_settings
from tq_cache.presets import Preset
from tq_cache.profile import Profile
from tq_cache.sample import Encoder, calibration_sample
from tq_core.storage import StrPath
from tq_kernels import Scoring, check_device

logger = logging.getLogger(__name__)


@dataclass
class _Known:
    """What is remembered of a decoder for as long as its `state` stays the same."""

    state: object
    identity: Identity
    profiles: dict[object, Profile] = field(default_factory=dict)
    codecs: dict[tuple[Profile, Preset], dict[int, LayerCodecs]] = field(default_factory=dict)


_known: weakref.WeakKeyDictionary[torch.nn.Module, _Known] = weakref.WeakKeyDictionary()


def prepare(
    model: PreTrainedModel, preset: Preset, path: StrPath | None, tokenizer: Any
) -> tuple[Profile, dict[int, LayerCodecs]]:
    """The profile, and the codecs on their layers' devices."""
    decoder = model.get_decoder()
    _check_architecture(model.config, decoder.config)
    known = _recall(decoder)
    source = (str(path), _modified(path)) if path is not None else tokenizer is None
    if source not in known.profiles:
        known.profiles[source] = (
            _calibrate(model, known.identity, tokenizer)
            if path is None
            else Profile.load(path, known.identity)
        )
    profile = known.profiles[source]
    if (profile, preset) not in known.codecs:
        devices = _layer_devices(decoder)
        for device in set(devices.values()):
            check_device(device)
        known.codecs[profile, preset] = {
            number: codecs.to(devices.get(number, torch.device("cpu")))
            for number, codecs in fit_codecs(profile, preset).items()
        }
    return profile, known.codecs[profile, preset]


def _modified(path: StrPath) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _check_architecture(outer: Any, config: Any) -> None:
    if outer.is_encoder_decoder:
        raise unsupported("encoder-decoder models")
    if getattr(config, "kv_lora_rank", None):
        raise unsupported("multi-head latent attention (MLA)")
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        raise unsupported(f"layers of type {', '.join(sorted(others))}")


def _recall(decoder: Any) -> _Known:
    settings, weights = relevant_settings(decoder.config.to_dict()), list(decoder.parameters())
    state = settings, [(w.data_ptr(), w.dtype, w.is_inference() or w._version) for w in weights]
    if decoder not in _known or _known[decoder].state != state:
        _known[decoder] = _Known(state, Identity.of(weights, settings))
    return _known[decoder]


def _layer_devices(decoder: torch.nn.Module) -> dict[Any, torch.device]:
    return {
        module.layer_idx: weight.device
        for module in decoder.modules()
        if hasattr(module, "layer_idx")
        for weight in module.parameters()
        if not weight.is_meta
    }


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


def _calibrate(model: PreTrainedModel, identity: Identity, tokenizer: Any) -> Profile:
    decoder = model.get_decoder()
    config = decoder.config

    def run(ids: torch.Tensor, positions: torch.Tensor, recorder: Recorder) -> None:
        def attend(module: Any, *arguments: Any) -> torch.Tensor:
            site = Site(module.layer_idx, Scoring(arguments[3]), output_projection(module))
            return recorder.attend(site, *arguments[:3]).transpose(1, 2).contiguous()

        ids, positions = ids.to(model.device), positions.to(model.device)
        training = [module for module in decoder.modules() if module.training]
        try:
            decoder.eval()
            with routed(decoder):
                decoder(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    position_ids=positions,
                    use_cache=False,
                    turboquant=attend,
                )
        finally:
            for module in training:
                module.training = True

    if not decoder.is_backend_compatible():
        raise unsupported(f"{type(model).__name__}, whose attention cannot be replaced")
    encode = _encoder(model, tokenizer)
    sample = calibration_sample(encode, config.vocab_size, config.max_position_embeddings)
    profile, origin = cached_profile(identity, sample, run, model.device)
    if len(profile.layers) != config.num_hidden_layers:
        raise unsupported(f"{type(model).__name__}, since not all its layers use attention")
    logger.info("TurboQuant profile: %s", origin)
    return profile
