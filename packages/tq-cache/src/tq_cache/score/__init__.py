"""Attention beside the kernels: prefill on another engine, and dense attention in PyTorch."""
