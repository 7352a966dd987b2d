# These tests must choose vLLM's platform before anything imports Triton, so they cannot share a
# process with those in tests/. They run when their folder is named.
collect_ignore = ["vllm_tests"]
