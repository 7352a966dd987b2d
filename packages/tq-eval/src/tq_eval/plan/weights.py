"""Estimates the size of a model's weights, by building the model on the meta device."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModel
from transformers.pytorch_utils import Conv1D

from tq_eval.plan.quantization import (
    UNQUANTIZED,
    UnknownSizeError,
    find_scheme,
    quantization_config,
)
from tq_eval.plan.shapes import ELEMENT_BYTES, check_divisible

_DECODER_NAMES = ("model", "model.language_model", "language_model.model")
"""Checkpoints keep the text decoder under one of these prefixes."""


def weight_bytes(config: Any, gpus: int = 1) -> int:
    """Estimates one GPU's share. Only the text decoder's linear layers count as quantized.

    Raises `UserError` if the size is not known, or vLLM cannot split the layers' groups.
    """
    scheme = find_scheme(settings := quantization_config(config))
    try:
        with torch.device("meta"):
            model = AutoModel.from_config(config, trust_remote_code=False)
    except (ImportError, ValueError) as error:
        raise UnknownSizeError("transformers cannot build it") from error
    elements = sum(weight.numel() for weight in model.parameters())
    if not getattr(config, "tie_word_embeddings", False):
        elements += model.get_input_embeddings().weight.numel()
    saved_bits = 0.0
    for names, weight in _linear_weights(model):
        weight_format = scheme(names)
        saved_bits += weight.numel() * (UNQUANTIZED.bits - weight_format.bits)
        if gpus > 1 and weight.ndim == 2 and names[0].endswith(("o_proj", "down_proj")):
            groups = math.ceil(weight.shape[1] / weight_format.group_size)
            check_divisible(
                groups, gpus, f"groups of {weight_format.group_size} inputs in {names[0]}"
            )
    if settings and not saved_bits:
        raise UnknownSizeError("its quantization config matches none of its layers")
    return math.ceil((elements * ELEMENT_BYTES - saved_bits / 8) / gpus)


def _linear_weights(model: Any) -> Iterator[tuple[list[str], torch.Tensor]]:
    """Yields each linear weight, after the names that its layer may have in a checkpoint."""
    prefixes = dict.fromkeys([*_DECODER_NAMES, model.base_model_prefix])
    for name, module in model.get_decoder().named_modules():
        for own_name, weight in module.named_parameters(recurse=False):
            if isinstance(module, torch.nn.Linear | Conv1D) and own_name == "weight":
                names = [name]
            elif name.endswith("experts") and weight.ndim == 3:
                # transformers stacks the experts, and fuses their gate and up projections.
                names = [name, f"{name}.0.{own_name.removeprefix('gate_')}"]
            else:
                continue
            yield [f"{prefix}.{each}" for prefix in prefixes for each in names], weight
