"""Runs a model with a chosen KV cache, in transformers or in vLLM, behind one interface."""
