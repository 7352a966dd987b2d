"""Calibrate with the model that the worker has just loaded, before any page exists."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.tokenizers import cached_tokenizer_from_config

from tq_cache import Profile
from tq_cache.calibration import cached_profile
from tq_cache.capture import Recorder, Site, output_projection
from tq_cache.identity import Identity
from tq_cache.sample import calibration_sample
from tq_kernels import Scoring


def find_profile(
    config: VllmConfig, model: torch.nn.Module, layers: dict[int, Any], path: str | None
) -> tuple[Profile, str]:
    """The profile of the attention `layers`, by number, and where it came from."""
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
        usual = {number: layer.impl for number, layer in layers.items()}
        try:
            for number, layer in layers.items():
                layer.impl = _Recording(
                    recorder, number, owners.get(layer, layer), layer.impl.scale
                )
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
            for number, layer in layers.items():
                layer.impl = usual[number]

    tokenizer = cached_tokenizer_from_config(model_config)
    sample = calibration_sample(
        None if tokenizer is None else tokenizer.encode,
        model_config.get_vocab_size(),
        model_config.max_model_len,
    )
    return cached_profile(identity, sample, run, device)


@dataclass
class _Recording:
    """Takes the place of a layer's attention implementation, whatever its backend."""

    recorder: Recorder
    number: int
    owner: torch.nn.Module
    scale: float

    def forward(self, layer: Any, *tensors: Any, output: torch.Tensor, **_: Any) -> None:
        query, key, value = (x.unflatten(0, (2, -1)).transpose(1, 2) for x in tensors[:3])
        site = Site(self.number, Scoring(self.scale), lambda x: output_projection(self.owner)(x)[0])
        result = self.recorder.attend(site, query, key, value)
        output.copy_(result.transpose(1, 2).flatten(0, 1))
