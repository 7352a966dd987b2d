"""Reads the plugin's options from `--kv-cache-dtype` and `--additional-config`."""

from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ConfigDict, InstanceOf, ValidationError

from tq_cache import PRESETS, Preset, UsageError, get_preset
from tq_cache.presets import OPTIONS

if TYPE_CHECKING:
    from vllm.config import VllmConfig

SHADOW_KEY = "turboquant_shadow"
"""In `capture_only` the dtype is vLLM's own, and `additional_config` keeps the preset here."""


class Options(BaseModel):
    """What `--additional-config '{"turboquant": {...}}'` sets. A preset checks its own options."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    preset: InstanceOf[Preset]
    profile: str | None = None
    mode: Literal["hybrid", "capture_only", "off"] = "hybrid"
    skip_dtype: Literal["auto", "fp8"] = "auto"


_OWN_OPTIONS = tuple(name for name in Options.model_fields if name != "preset")


def preset_name(config: "VllmConfig") -> str | None:
    """Returns the preset that this engine runs or tries, or None if it uses no TurboQuant."""
    if config.cache_config.cache_dtype in PRESETS:
        return config.cache_config.cache_dtype
    additional = config.additional_config
    return additional.get(SHADOW_KEY) if isinstance(additional, dict) else None


def read_options(config: "VllmConfig") -> Options:
    """Raises `UsageError` for an option that is unknown or has a wrong value."""
    given = config.additional_config.get("turboquant", {})
    if not isinstance(given, dict):
        raise UsageError(f'"turboquant" in --additional-config must be an object, not {given!r}')
    known = (*OPTIONS, *_OWN_OPTIONS)
    if unknown := sorted(given.keys() - known):
        raise UsageError(f"unknown option {unknown[0]!r}; TurboQuant's are {', '.join(known)}")
    preset = _read_preset(config, {name: given[name] for name in OPTIONS if name in given})
    own = {name: given[name] for name in _OWN_OPTIONS if name in given}
    try:
        return Options(preset=preset, **own)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(
            f"TurboQuant's option {problem['loc'][0]} cannot be {problem['input']!r}. "
            f"{problem['msg']}."
        ) from None


def _read_preset(config: "VllmConfig", given: dict[str, object]) -> Preset:
    """The layers that `--kv-cache-dtype-skip-layers` numbers are skipped too."""
    name = preset_name(config)
    assert name is not None
    skipped = get_preset(name, **given).skip_layers
    flagged = [int(n) for n in config.cache_config.kv_cache_dtype_skip_layers if n.isdecimal()]
    return get_preset(name, **given | {"skip_layers": [*skipped, *flagged]})
