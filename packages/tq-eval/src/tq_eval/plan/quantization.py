"""Reads from a checkpoint's quantization config how many bits each weight takes."""

import fnmatch
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils import cached_file

from tq_eval.errors import UserError


class WeightFormat(NamedTuple):
    bits: float
    """One weight takes this many bits, with its share of the scales and zero points."""
    group_size: int = 1
    """This many inputs share a scale. A GPU's share of a layer must hold whole groups."""


UNQUANTIZED = WeightFormat(16)

Scheme = Callable[[Sequence[str]], WeightFormat]
"""Gives a linear layer's format from the names that the layer may have in the checkpoint."""

_MODELOPT_FORMATS = {
    "FP8": WeightFormat(8),
    "FP8_PER_CHANNEL_PER_TOKEN": WeightFormat(8),
    "FP8_PB_WO": WeightFormat(8, 128),
    "W8A16_FP8": WeightFormat(8),
    "MXFP8": WeightFormat(8 + 8 / 32, 32),
    "NVFP4": WeightFormat(4 + 8 / 16, 16),
    "W4A16_NVFP4": WeightFormat(4 + 8 / 16, 16),
}
_EXCLUSION_KEYS = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")


class UnknownSizeError(UserError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the size of this model's weights is not known: {cause}; give --reserved")


def quantization_config(config: Any) -> dict[str, Any] | None:
    """Looks where vLLM does: in the config, in ModelOpt's own file, and in the text config."""
    if found := getattr(config, "quantization_config", None):
        return found
    if config.name_or_path and (
        path := cached_file(
            config.name_or_path,
            "hf_quant_config.json",
            _raise_exceptions_for_missing_entries=False,
        )
    ):
        try:
            return json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}") from error
    text = config.get_text_config()
    return (
        getattr(config, "compression_config", None)
        or getattr(text, "quantization_config", None)
        or getattr(text, "compression_config", None)
    )


def find_scheme(settings: dict[str, Any] | None) -> Scheme:
    """Returns the scheme of a quantization config, or raises `UnknownSizeError`."""
    if not settings:
        return lambda _: UNQUANTIZED
    method = settings.get("quant_method", "").lower().replace("_", "-")
    if "quant_algo" in (nested := settings.get("quantization", settings)):
        return _modelopt(nested)
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if method == "fp8":
        block = settings.get("weight_block_size") or [1]
        return _excluding(settings, lambda _: WeightFormat(8, block[-1]))
    if method == "mxfp4":
        experts = WeightFormat(4 + 8 / 32)
        return _excluding(settings, lambda names: experts if "experts" in names[0] else UNQUANTIZED)
    has_layer_overrides = settings.get("dynamic") or settings.get("extra_config")
    if (bits := settings.get("bits")) and not has_layer_overrides:
        # As in AWQ and GPTQ, each group has a 16-bit scale and a zero point of `bits` bits.
        group = settings.get("group_size") or -1
        grouped = (
            WeightFormat(bits + (16 + bits) / group, group) if group > 0 else WeightFormat(bits)
        )
        return _excluding(settings, lambda _: grouped)
    raise UnknownSizeError(f"it is quantized with {method or 'an unnamed method'}")


def _excluding(settings: dict[str, Any], scheme: Scheme) -> Scheme:
    """Wraps `scheme` so that the layers which the config excludes stay unquantized.

    An exclusion is a wildcard pattern that matches whole dot-separated parts of a layer's name.
    """
    patterns = [pattern for key in _EXCLUSION_KEYS for pattern in settings.get(key) or ()]
    excluded = re.compile("|".join(fnmatch.translate(f"*.{x.strip('.')}.*") for x in patterns))

    def format_of(names: Sequence[str]) -> WeightFormat:
        if patterns and any(excluded.match(f".{name}.") for name in names):
            return UNQUANTIZED
        return scheme(names)

    return format_of


def _modelopt(settings: dict[str, Any]) -> Scheme:
    def named(algorithm: Any) -> WeightFormat:
        if (found := _MODELOPT_FORMATS.get(str(algorithm).upper())) is None:
            raise UnknownSizeError(f"it is quantized with ModelOpt's {algorithm}")
        return found

    if str(settings["quant_algo"]).upper() != "MIXED_PRECISION":
        return _excluding(settings, lambda _: named(settings["quant_algo"]))
    layers = settings.get("quantized_layers") or {}
    formats = {name: named(layer.get("quant_algo")) for name, layer in layers.items()}
    return lambda names: next((formats[name] for name in names if name in formats), UNQUANTIZED)


def _compressed_tensors(settings: dict[str, Any]) -> Scheme:
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise UnknownSizeError("it is sparse")
    groups = (settings.get("config_groups") or {}).values()
    if not groups or not all(isinstance(group, dict) for group in groups):
        raise UnknownSizeError("its config_groups do not describe the weights")
    # An ignored layer comes first, then a target that names a layer, then one that names a class.
    rules = [(target, UNQUANTIZED) for target in settings.get("ignore") or ()]
    for group in groups:
        rules += [(target, _group_format(group.get("weights"))) for target in group["targets"]]
    by_name: dict[str, WeightFormat] = {}
    by_pattern = []
    for target, weight_format in rules:
        if target.startswith("re:"):
            by_pattern.append((re.compile(target.removeprefix("re:")), weight_format))
        else:
            by_name.setdefault(target, weight_format)

    def format_of(names: Sequence[str]) -> WeightFormat:
        matches = [by_name[name] for name in names if name in by_name]
        for pattern, weight_format in by_pattern:
            if any(pattern.match(name) for name in names):
                matches.append(weight_format)
        if UNQUANTIZED in matches:
            return UNQUANTIZED
        return matches[0] if matches else by_name.get("Linear", UNQUANTIZED)

    return format_of


def _group_format(weights: dict[str, Any] | None) -> WeightFormat:
    if not weights:
        return UNQUANTIZED
    bits = weights.get("num_bits", 8)
    if block := weights.get("block_structure"):
        return WeightFormat(bits, block[-1])
    if (group := weights.get("group_size") or -1) < 0:
        return WeightFormat(bits)
    scale_bits = 8 if weights.get("type") == "float" and group <= 32 else 16
    zero_bits = 0 if weights.get("symmetric", True) else bits
    return WeightFormat(bits + (scale_bits + zero_bits) / group, group)
