import pytest
import torch
from driving import (
    QUANTIZATION,
    STEPS,
    assert_no_leak,
    distance,
    generate,
    metric,
    ruin_pages,
    scheduler,
    tokens,
)
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import SamplingParams

from tq_cache import PRESETS
from tq_cache.hf import TurboQuantCache

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, engine, tiny):
        with engine(tiny, max_num_batched_tokens=256) as llm:
            yield llm
            assert_no_leak(llm)

    def test_it_computes_what_the_transformers_cache_does(self, llm, reference):
        (request,) = generate(llm, [tokens(250, 0)])
        through_ours = distance(request, reference, TurboQuantCache(reference))
        assert through_ours < 0.3 * distance(request, reference)

    def test_mixed_batches_with_chunked_prefill(self, llm, reference):
        lengths = [1, 700, 3, 33, 64, 300, 37, 129]
        for request in generate(llm, [tokens(n, seed=n) for n in lengths]):
            limit = 1e-3 if len(request.prompt_token_ids) + STEPS <= 36 else QUANTIZATION
            assert distance(request, reference) < limit

    def test_the_second_request_with_a_shared_prefix_hits(self, llm, reference):
        prefix = tokens(330, 1)
        cached = []
        for prompt in prefix + tokens(200, 2), prefix + tokens(90, 3), prefix, prefix + [5] * 22:
            (request,) = generate(llm, [prompt])
            cached.append(request.num_cached_tokens)
            assert distance(request, reference) < QUANTIZATION
        # A hit leaves at least a window of 32 tokens to compute.
        assert cached == [0, 320, 256, 320]

    def test_a_prefix_is_shared_within_the_step_that_computes_it(self, llm, reference):
        requests = generate(llm, [tokens(128, 4) + tokens(40, seed) for seed in (5, 6)])
        assert [request.num_cached_tokens for request in requests] == [0, 128]
        assert max(distance(request, reference) for request in requests) < QUANTIZATION

    def test_ruined_pages_are_noticed(self, llm, reference):
        generate(llm, [tokens(400, 7)])
        ruin_pages(llm)
        assert distance(generate(llm, [tokens(400, 7)])[0], reference) > 2 * QUANTIZATION


def test_preempted_requests_resume_correctly(engine, tiny, reference):
    limits = {"kv_cache_memory_bytes": 380_000, "max_model_len": 256}
    with engine(tiny, **limits) as llm:
        requests = generate(llm, [tokens(8, seed) for seed in range(4)], steps=70)
        assert metric(llm, "num_preemptions") > 0
        assert max(distance(request, reference) for request in requests) < QUANTIZATION
        assert_no_leak(llm)


@pytest.mark.parametrize(
    ("kind", "settings", "arguments"),
    [
        ("llama", {"num_key_value_heads": 4, "head_dim": 96}, {"dtype": "float16"}),
        ("qwen3", {}, {"dtype": "bfloat16", "turboquant": {"window": 1, "sinks": 40}}),
        ("qwen2", {}, {"enable_prefix_caching": False, "turboquant": {"sinks": 0}}),
    ],
)
def test_other_shapes_dtypes_and_options(engine, save_model, kind, settings, arguments):
    folder = save_model(kind, **settings)
    reference = AutoModelForCausalLM.from_pretrained(folder)
    with engine(folder, max_num_batched_tokens=128, **arguments) as llm:
        for prompts in [tokens(300, 0), tokens(5, 1)], [tokens(300, 0)]:
            assert max(distance(r, reference) for r in generate(llm, prompts)) < QUANTIZATION
        assert_no_leak(llm)


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        *((name, {}) for name in PRESETS if name != "tq4"),
        ("tq3", {"key_bits": 4, "value_bits": 1, "skip_layers": [0], "window": 8}),
        ("tq4", {"skip_layers": [1]}),
    ],
)
def test_each_preset_computes_what_it_does_in_transformers(
    engine, tiny, reference, preset, options
):
    with engine(tiny, options, kv_cache_dtype=preset) as llm:
        (request,) = generate(llm, [tokens(400, 0)], steps=3)
    through_ours = distance(request, reference, TurboQuantCache(reference, preset, **options))
    assert through_ours < 0.4 * distance(request, reference)


def test_the_scheduler_admits_over_three_times_the_requests(engine, save_model):
    folder, running = save_model(max_position_embeddings=4096, num_hidden_layers=1), {}
    for dtype in "auto", "tq4":
        limits = {"max_num_seqs": 32, "max_num_batched_tokens": 1 << 17}
        with engine(folder, kv_cache_dtype=dtype, dtype="bfloat16", **limits) as llm:
            for seed in range(32):
                prompt = {"prompt_token_ids": tokens(4000, seed)}
                llm.llm_engine.add_request(str(seed), prompt, SamplingParams())
            running[dtype] = len(scheduler(llm).schedule().scheduled_new_reqs)
    assert running == {"auto": 4, "tq4": 14}


def test_greedy_output_equals_transformers_while_the_window_covers_all(engine):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    story = "The keeper climbed the stairs at dusk, trimmed the wick and noted the wind. " * 6
    prompts = [tokenizer.encode(text) for text in (story + "One night", "def quicksort(items):")]
    limits = {
        "max_model_len": 1024,
        "max_num_batched_tokens": 64,
        "kv_cache_memory_bytes": 64 << 20,
    }
    with engine(SMOLLM, {"window": 256}, skip_tokenizer_init=False, **limits) as llm:
        requests = generate(llm, prompts, steps=16, logprobs=None)
    for prompt, request in zip(prompts, requests, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)
        assert list(request.outputs[0].token_ids) == expected[0, len(prompt) :].tolist()
