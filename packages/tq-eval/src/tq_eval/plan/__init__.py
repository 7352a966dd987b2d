"""What a model's KV cache takes in vLLM, worked out from its config."""
