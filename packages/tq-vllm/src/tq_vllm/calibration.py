"""Calibrate with the model that the worker has just loaded, before any page exists."""

import functools
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.tokenizers import cached_tokenizer_from_config

from tq_cache import Profile
from tq_cache.calibration import cached_profile
from tq_cache.capture import Recorder, calibration_sample
from tq_cache.identity import Identity


def find_profile(
    config: VllmConfig, model: torch.nn.Module, layers: list[Any], path: str | None
) -> tuple[Profile, str]:
    """The profile, with layers numbered by their place in `layers`, and where it came from."""
    model_config = config.model_config
    settings = {
        **model_config.hf_text_config.to_dict(),
        "max_model_len": model_config.max_model_len,
    }
    identity = Identity.of(model.parameters(), settings)
    if path is not None:
        return Profile.load(path, identity), f"read from {path}"
    owners = {child: parent for parent in model.modules() for child in parent.children()}
    device = next(model.parameters()).device

    def run(ids: torch.Tensor, positions: torch.Tensor, recorder: Recorder) -> None:
        try:
            for number, layer in enumerate(layers):
                owner = owners.get(layer, layer)
                layer.impl.capture = functools.partial(_record, recorder, number, owner)
            with set_forward_context(
                None, config, ids.numel(), slot_mapping={}, skip_compiled=True
            ):
                model(
                    input_ids=ids.flatten().to(device, torch.int32),
                    positions=positions.flatten().to(device),
                    intermediate_tensors=None,
                    inputs_embeds=None,
                )
        finally:
            for layer in layers:
                layer.impl.capture = None

    tokenizer = cached_tokenizer_from_config(model_config)
    sample = calibration_sample(
        None if tokenizer is None else tokenizer.encode,
        model_config.get_vocab_size(),
        model_config.max_model_len,
    )
    return cached_profile(identity, sample, run)


def _record(
    recorder: Recorder,
    number: int,
    owner: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    query, key, value = (x.unflatten(0, (2, -1)).transpose(1, 2) for x in (query, key, value))
    return recorder.attend(number, owner, query, key, value, scale).transpose(1, 2).flatten(0, 1)
