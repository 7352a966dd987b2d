"""What the caches are called, on the command line, in result files and in tables."""

EXACT, FP8 = "exact", "fp8"
BUILT_IN = "turboquant_4bit_nc"


def simulated(engine: str) -> list[str]:
    return [FP8] if engine == "transformers" else []


def label(cache: str, engine: str) -> str:
    return f"{cache} (simulated)" if cache in simulated(engine) else cache


def vllm_dtype(cache: str) -> str:
    return "auto" if cache == EXACT else cache
