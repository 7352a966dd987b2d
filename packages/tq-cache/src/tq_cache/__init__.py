"""A calibrated TurboQuant KV cache. For transformers, see `tq_cache.hf`."""

from tq_cache.capture.profile import Profile, ProfileError
from tq_cache.errors import UsageError
from tq_cache.presets import PRESETS, Preset, get_preset

__all__ = ["PRESETS", "Preset", "Profile", "ProfileError", "UsageError", "get_preset"]
