"""vLLM's official CUDA wheel with no GPU (TQ_VLLM_CPU=1), for tests and trials."""
