"""DeepSeek's latent attention through vLLM's CUDA worker and the compiled kernels."""

import scenarios
from families import DEEPSEEK_HEADS, MLA


def test_mla(engine):
    # A small latent keeps the emulation short.
    settings = MLA | DEEPSEEK_HEADS | {"kv_lora_rank": 64}
    with engine("deepseek_v3", settings) as (llm, reference), scenarios.poisoned_cache(llm):
        scenarios.assert_cuda_defaults(llm)
        scenarios.check_chunked_prompt_and_prefix_hit(llm, reference)
        scenarios.check_mixed_batches(llm, reference)
        scenarios.check_that_replays_read_the_pages(llm, reference)
