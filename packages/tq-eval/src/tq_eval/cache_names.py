"""Names the caches, as the command line, result files and tables spell them."""

EXACT = "exact"
"""The uncompressed cache is the reference for every other."""
FP8 = "fp8"
VLLM_TURBOQUANT = "turboquant_4bit_nc"
"""This is vLLM's built-in TurboQuant cache at 4 bits."""


def simulated_caches(engine: str) -> list[str]:
    """Returns the caches that the engine imitates by rounding, with no saving of memory."""
    return [FP8] if engine == "transformers" else []


def cache_label(cache: str, engine: str) -> str:
    return f"{cache} (simulated)" if cache in simulated_caches(engine) else cache


def vllm_dtype(cache: str) -> str:
    """Returns the value of vLLM's `--kv-cache-dtype` that selects the cache."""
    return "auto" if cache == EXACT else cache
