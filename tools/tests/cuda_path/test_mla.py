"""DeepSeek's latent attention through vLLM's CUDA worker and the compiled kernels."""

import scenarios
from families import MLA

# vLLM's CUDA prefill backends take only DeepSeek's head sizes. The latent stays small, for speed.
HEAD_SIZES = {
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


def test_mla(engine):
    with engine("deepseek_v3", MLA | HEAD_SIZES) as (llm, reference), scenarios.poisoned_cache(llm):
        scenarios.assert_cuda_defaults(llm)
        scenarios.check_chunked_prompt_and_prefix_hit(llm, reference)
        scenarios.check_mixed_batches(llm, reference)
        scenarios.check_that_replays_read_the_pages(llm, reference)
