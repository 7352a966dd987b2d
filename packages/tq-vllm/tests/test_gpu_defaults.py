"""The engine as a user starts it on a GPU. `nox -s tests-cuda-path` runs this traffic without."""

import pytest
import scenarios
import torch
from driving import ON_GPU
from transformers import AutoModelForCausalLM


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU and TQ_TEST_GPU=1")
def test_llama_with_all_of_vllms_defaults(save_model):
    # A prompt must be able to exceed the default budget of tokens for a step.
    folder = save_model(dtype="bfloat16", max_position_embeddings=32768)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with scenarios.default_engine(folder) as llm, scenarios.poisoned_cache(llm):
        scenarios.assert_cuda_defaults(llm)
        scenarios.check_chunked_prompt_and_prefix_hit(llm, reference)
        scenarios.check_mixed_batches(llm, reference)
        scenarios.check_hit_on_block_completed_in_same_step(llm, reference, tokens_left=(32, 130))
        scenarios.check_that_replays_read_the_pages(llm, reference)
