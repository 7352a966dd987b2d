"""A prefix hit leaves a window of 32 tokens to compute, wherever its pages come from."""

import pytest
from driving import QUANTIZATION, assert_no_leak, distance, generate, tokens
from families import FAMILIES
from transformers import AutoModelForCausalLM

OFFLOADING = {"kv_offloading_size": 0.01, "enable_prefix_caching": True, "block_size": 64}


@pytest.mark.parametrize(
    ("family", "offloaded"), [("convolution", False), ("convolution", True), ("gemma3", True)]
)
def test_a_repeated_prompt_hits_the_last_block_before_its_window(
    engine, save_model, family, offloaded
):
    kind, settings = FAMILIES[family]
    folder = save_model(kind, **settings)
    reference = AutoModelForCausalLM.from_pretrained(folder)
    with engine(folder, **OFFLOADING if offloaded else {}) as llm:
        for length, expected in (257, 192), (287, 192), (288, 256):
            prompt = tokens(length, seed=length)
            generate(llm, [prompt], steps=2)
            if offloaded:
                assert llm.reset_prefix_cache()
            (request,) = generate(llm, [prompt], steps=1)
            assert request.num_cached_tokens == expected
            assert distance(request, reference) < QUANTIZATION
        assert_no_leak(llm)


def test_a_hybrid_passes_over_a_cached_state_within_the_window(engine, save_model):
    kind, settings = FAMILIES["convolution"]
    prompt = tokens(300, seed=0)
    with engine(save_model(kind, **settings)) as llm:
        generate(llm, [prompt], steps=1)
        hits = [generate(llm, [prompt[:n]], steps=1)[0].num_cached_tokens for n in (260, 260, 300)]
    # The first request left a state only at 256. The second leaves one at 192 for the third.
    assert hits == [0, 192, 256]
