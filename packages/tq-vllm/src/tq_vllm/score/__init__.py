"""Attention over the compressed cache: the backend, its metadata and the prefill engines."""
