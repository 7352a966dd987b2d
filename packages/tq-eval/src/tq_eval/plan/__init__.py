"""Calculates from a model's config how much memory its weights and KV cache take in vLLM."""
