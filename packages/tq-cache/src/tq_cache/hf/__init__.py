"""TurboQuant as a transformers cache. Needs the `hf` extra."""

from tq_cache.hf.cache import TurboQuantCache

__all__ = ["TurboQuantCache"]
