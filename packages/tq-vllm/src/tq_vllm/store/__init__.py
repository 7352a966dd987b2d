"""The compressed cache in vLLM's block pool: its codecs, its specs and its allocation."""
