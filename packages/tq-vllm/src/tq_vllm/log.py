"""The plugin logs through vLLM's own logger, so vLLM's logging settings apply to it."""

from vllm.logger import init_logger

logger = init_logger("vllm.turboquant")
