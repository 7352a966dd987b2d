"""vLLM's engine features, each beside a compressed cache."""

import json

import pytest
import torch
from driving import (
    ON_GPU,
    QUANTIZATION,
    VOCABULARY,
    assert_no_leak,
    distance,
    fill_pool,
    generate,
    layers,
    metric,
    scheduler,
    tokens,
)
from families import FAMILIES
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.worker.workspace import init_workspace_manager, lock_workspace


def eagle_head(folder):
    weights = load_file(f"{folder}/model.safetensors")
    weights = {name.removeprefix("model."): x for name, x in weights.items() if ".layers." in name}
    del weights["layers.0.input_layernorm.weight"]
    save_file(weights | {"fc.weight": 0.1 * torch.randn(64, 128)}, f"{folder}/model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("family", "method"),
    [("mla", "ngram"), ("sliding", "draft_model"), ("sliding", "eagle")],
)
@pytest.mark.usefixtures("steps_in_flight")
def test_speculation_rolls_back_rejected_tokens(engine, save_model, family, method):
    def blur(model):
        for weight in model.parameters():
            weight += 0.01 * torch.randn_like(weight)

    kind, settings = FAMILIES[family]
    folder = save_model(kind, **settings)
    reference = AutoModelForCausalLM.from_pretrained(folder)
    if method == "ngram":
        draft = {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
    elif method == "eagle":
        draft = {"model": eagle_head(save_model(num_hidden_layers=1))}
    else:
        draft = {"model": save_model(kind, adjust=blur, **settings)}
    speculation = {"method": method, "num_speculative_tokens": 3, **draft}
    # With a short window, tokens that replaced rejected ones are soon read from pages.
    with engine(folder, {"window": 4}, speculative_config=speculation) as llm:
        requests = generate(llm, [tokens(440, 0), tokens(250, 1)], steps=14)
        drafted = metric(llm, "spec_decode_num_draft_tokens")
        accepted = metric(llm, "spec_decode_num_accepted_tokens")
        assert drafted > accepted >= (method == "draft_model")
        assert max(distance(request, reference) for request in requests) < QUANTIZATION
        assert_no_leak(llm)


def test_the_largest_steps_run_after_the_workspace_is_locked(engine, tiny, reference):
    speculation = {"method": "draft_model", "model": tiny, "num_speculative_tokens": 7}
    with engine(tiny, speculative_config=speculation, max_num_seqs=3) as llm:
        if not ON_GPU:
            init_workspace_manager(torch.device("cpu"))
        lock_workspace()
        (longest,) = generate(llm, [tokens(1022, 0)], steps=2)
        fullest = generate(llm, [tokens(100, seed) for seed in range(3)], steps=9)
        assert metric(llm, "spec_decode_num_draft_tokens") >= 3 * 7
    assert max(distance(request, reference) for request in (longest, *fullest)) < QUANTIZATION


def test_several_samples_of_one_prompt(engine, tiny, reference):
    sampling = SamplingParams(
        n=3, top_p=0.9, seed=0, max_tokens=4, ignore_eos=True, logprobs=VOCABULARY
    )
    with engine(tiny) as llm:
        (request,) = llm.generate({"prompt_token_ids": tokens(300, 0)}, sampling)
        assert_no_leak(llm)
    samples = list(request.outputs)
    assert len({tuple(sample.token_ids) for sample in samples}) == 3
    for sample in samples:
        request.outputs = [sample]
        assert distance(request, reference) < QUANTIZATION


@pytest.mark.parametrize(("family", "target"), [("sliding", "v_proj"), ("mla", "kv_b_proj")])
def test_lora_and_base_requests_share_a_batch(engine, save_model, tmp_path, family, target):
    kind, settings = FAMILIES[family]
    folder = save_model(kind, **settings)
    base, tuned = (AutoModelForCausalLM.from_pretrained(folder) for _ in "ab")
    weights = {}
    for name, linear in tuned.named_modules():
        if name.endswith(target):
            a, b = (
                0.1 * torch.randn(8, linear.in_features),
                0.2 * torch.randn(linear.out_features, 8),
            )
            weights |= {
                f"base_model.model.{name}.lora_{n}.weight": x for n, x in (("A", a), ("B", b))
            }
            linear.weight.data += b @ a
    save_file(weights, tmp_path / "adapter_model.safetensors")
    adapter = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": [target]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    with engine(folder, dtype="float16", enable_lora=True, long_prefill_token_threshold=200) as llm:
        loras = [LoRARequest("tuned", 1, str(tmp_path)), None]
        adapted, plain = generate(llm, [tokens(300, 0)] * 2, steps=3, lora_request=loras)
    assert distance(plain, base) < QUANTIZATION
    assert distance(adapted, tuned) < QUANTIZATION
    assert distance(adapted, base) > 2 * QUANTIZATION


def test_sleep_may_discard_the_cache(engine, tiny, reference):
    with engine(tiny, enable_sleep_mode=ON_GPU) as llm:
        generate(llm, [tokens(300, 0)], steps=1)
        llm.sleep(level=2)
        llm.wake_up()
        llm.collective_rpc("reload_weights")
        fill_pool(llm, 0xFF)
        (request,) = generate(llm, [tokens(300, 0)])
        assert request.num_cached_tokens == 0
        assert distance(request, reference) < QUANTIZATION


def test_blocks_of_several_pages_give_the_same_result(engine, tiny):
    found = []
    for size in 64, 192:
        with engine(
            tiny, kv_cache_dtype="tq3", block_size=size, long_prefill_token_threshold=200
        ) as llm:
            requests = generate(llm, [tokens(500, 0), tokens(190, 1)], steps=4)
            found.append([request.outputs[0].cumulative_logprob for request in requests])
    assert found[0] == pytest.approx(found[1], abs=1e-4)


def test_skipped_layers_may_use_fp8(engine, tiny, reference):
    options, backend = {"skip_layers": [0], "skip_dtype": "fp8"}, "FLASHINFER" if ON_GPU else None
    with engine(tiny, options, dtype="float16", attention_backend=backend) as llm:
        first, second = (layers(llm)[f"model.layers.{n}.self_attn.attn"] for n in (0, 1))
        assert (first.kv_cache_dtype, first.kv_cache.itemsize) == ("fp8", 1)
        assert second.kv_cache_dtype == "tq4"
        # In groups of their own, the two layers would pad each other's blocks.
        groups = scheduler(llm).kv_cache_config.kv_cache_groups
        assert {first.layer_name, second.layer_name} in [set(g.layer_names) for g in groups]
        assert distance(generate(llm, [tokens(400, 0)])[0], reference) < QUANTIZATION
        # Kernels for other caches load it and mask it by multiplying, so it must hold no NaN.
        assert not first.kv_cache[0].any()


def test_offloaded_pages_come_back_with_their_sinks(engine, save_model):
    kind, settings = FAMILIES["gemma3"]
    folder = save_model(kind, **settings)
    reference = AutoModelForCausalLM.from_pretrained(folder)
    with engine(folder, kv_offloading_size=0.01, enable_prefix_caching=True) as llm:
        (first,) = generate(llm, [tokens(600, 0)], steps=3)
        assert llm.reset_prefix_cache()
        fill_pool(llm, 0xFF)
        (second,) = generate(llm, [tokens(600, 0)], steps=3)
        assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 512)
        assert distance(second, reference) < QUANTIZATION


@pytest.mark.parametrize("family", ["mla", "shared-kv"])
def test_torch_compile_traces_around_the_cache(engine, save_model, monkeypatch, family):
    # On a GPU, vLLM would otherwise load what an earlier run compiled, and trace nothing.
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    kind, settings = FAMILIES[family]
    folder, graphs = save_model(kind, **settings), torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    compiled = (
        {"mode": "VLLM_COMPILE"} if ON_GPU else {"mode": "DYNAMO_TRACE_ONCE", "backend": "eager"}
    )
    with engine(folder, compilation_config=compiled, long_prefill_token_threshold=200) as llm:
        (request,) = generate(llm, [tokens(300, 0)], steps=3)
    assert graphs["unique_graphs"] > before
    assert 1e-3 < distance(request, AutoModelForCausalLM.from_pretrained(folder)) < QUANTIZATION
