"""Finds how far a model's positions reach, with the RoPE scaling in its transformers config."""

from typing import Any


def rope_parameters(config: Any) -> list[dict[str, Any]]:
    """Returns one dictionary for each type of layer that has RoPE."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if "rope_type" in parameters:
        return [parameters]
    return [each for each in parameters.values() if isinstance(each, dict) and "rope_type" in each]


def max_positions(config: Any) -> int | None:
    """Returns how many positions the text model is configured for, or None if it does not say.

    Users often add scaling and leave `max_position_embeddings` as it was.
    """
    if not (configured := getattr(config, "max_position_embeddings", None)):
        return None
    scaled = [_scaled_positions(config, rope) for rope in rope_parameters(config)]
    return max([configured, *scaled])


def unscaled_positions(config: Any) -> int | None:
    """Returns the length past which dynamic or LongRoPE scaling changes its frequencies, if any."""
    for rope in rope_parameters(config):
        if rope["rope_type"] == "dynamic":
            return config.max_position_embeddings
        if rope["rope_type"] == "longrope":
            return rope["original_max_position_embeddings"]
    return None


def _scaled_positions(config: Any, rope: dict[str, Any]) -> int:
    configured, kind = config.max_position_embeddings, rope["rope_type"]
    original = rope.get("original_max_position_embeddings") or configured
    # The factor of these models describes how they were trained, and their limit includes it.
    is_counted = "gemma3" in config.model_type or (kind == "llama3" and original < configured)
    if kind in ("default", "proportional") or is_counted:
        return configured
    base = configured if kind in ("linear", "dynamic") else original
    return int(base * (rope.get("factor") or 1))
