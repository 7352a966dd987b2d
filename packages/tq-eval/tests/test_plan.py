"""`vllm_tests/test_capacity.py` checks the same figures against vLLM's real planner."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tq_cache.hf import TurboQuantCache
from tq_eval.inputs import context_limit
from tq_eval.plan.shapes import cache_shapes
from tq_eval.plan.weights import weight_bytes

LLAMA_8B = {
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
LINEAR_8B = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
ATTENTION_8B = 32 * 4096 * (2 * 4096 + 2 * 1024)
GPUS = "--memory", "80GiB", "--tensor-parallel-size"
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}


def compressed_tensors(targets=("Linear",), ignore=("lm_head",), **weights):
    weights = {"num_bits": 4, "type": "int", "group_size": 128} | weights
    groups = {"group_0": {"targets": targets, "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore}


@pytest.fixture
def plan(tq):
    """The figures by cache, for a folder that holds only a config."""

    def run(kind, settings, *flags):
        AutoConfig.for_model(kind, **settings).save_pretrained("model")
        result = tq("plan", "model", "--json", "plan.json", *flags)
        assert result.exit_code == 0, (result.output, result.exception)
        figures = json.loads(Path("plan.json").read_text())
        return figures | {row["cache"]: row for row in figures["caches"]}

    return run


def test_a_24_gib_card_with_an_8b_model(plan):
    found = plan("llama", LLAMA_8B, "--memory", "24GiB")
    assert found["cache_bytes"] == pytest.approx(0.9 * (24 << 30) - 2 * 8.03e9, 1e-3)
    sizes = [found[cache]["bytes_per_token"] // (32 * 8) for cache in ("bf16", "fp8", "tq4", "tq2")]
    assert sizes == [512, 256, 132, 68]
    assert found["bf16"]["longest_context"] == found["cache_bytes"] // 131072 // 64 * 64
    assert found["tq4"]["longest_context"] == 131072
    assert found["bf16"]["sequences"] == found["cache_bytes"] / (131072 * 32768)


def test_tensor_parallelism_divides_heads_but_not_mlas_latent(plan):
    flags = "--memory", "8GiB", "--reserved", "0", "--context", "4k", "--tensor-parallel-size", 4
    assert plan("llama", LLAMA_8B, *flags)["bf16"]["bytes_per_token"] == 131072 // 4
    mla = plan("deepseek_v3", {}, *flags)
    assert (mla["bf16"]["bytes_per_token"], mla["tq4"]["bytes_per_token"]) == (61 * 1152, 61 * 292)
    assert "paper-3.5" not in mla


def test_shared_layers_take_nothing_and_global_ones_have_their_own_heads(plan):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    sizes = {
        "num_kv_shared_layers": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "global_head_dim": 128,
    }
    found = plan("gemma4_text", layers | sizes, "--memory", "1GB", "--reserved", "0")
    assert found["fp8"]["bytes_per_token"] == 2 * (64 + 128)


def test_the_estimate_of_the_weights_is_the_models_size(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.bfloat16)
    assert weight_bytes(model.config) == sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize(
    ("quantization", "quantized", "bits"),
    [
        (AWQ, LINEAR_8B, 4 + 20 / 128),
        ({"quant_method": "fp8", "ignored_layers": ["self_attn"]}, LINEAR_8B - ATTENTION_8B, 8),
        (compressed_tensors(), LINEAR_8B, 4 + 16 / 128),
        (compressed_tensors(num_bits=8, type="float", group_size=None), LINEAR_8B, 8),
        (compressed_tensors(type="float", group_size=16), LINEAR_8B, 4.5),
        (compressed_tensors(ignore=["re:.*mlp.*"]), ATTENTION_8B, 4 + 16 / 128),
        (compressed_tensors(targets=["re:.*self_attn.*"]), ATTENTION_8B, 4 + 16 / 128),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}, LINEAR_8B, 8),
        (
            {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.1"]},
            LINEAR_8B * 31 / 32,
            4.5,
        ),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"model.layers.0.mlp.up_proj": {"quant_algo": "FP8"}},
            },
            4096 * 14336,
            8,
        ),
    ],
)
def test_quantized_layers_are_sized_with_their_scales(quantization, quantized, bits):
    plain, config = (AutoConfig.for_model("llama", **LLAMA_8B) for _ in range(2))
    config.quantization_config = quantization
    assert weight_bytes(plain) - weight_bytes(config) == quantized * (16 - bits) / 8


def test_quantization_is_found_in_the_text_config_and_in_modelopts_own_file(plan):
    def cache_bytes(**text):
        settings = {"text_config": LLAMA_8B | {"model_type": "llama"} | text}
        return plan("llava", settings, "--memory", "80GiB")["cache_bytes"]

    plain = cache_bytes()
    assert cache_bytes(quantization_config={"quant_method": "fp8"}) - plain == LINEAR_8B
    settings = {"quant_algo": "NVFP4", "exclude_modules": ["language_model.*.mlp*"]}
    Path("model/hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert cache_bytes() - plain == ATTENTION_8B * 11.5 / 8


def test_kimi_k2_is_read_as_deepseek_v3_and_its_experts_are_sized(tq):
    """Its checkpoint holds a trillion weights, in FP8."""
    sizes = {"n_routed_experts": 384, "num_attention_heads": 64, "num_key_value_heads": 64}
    sizes |= {"first_k_dense_replace": 1, "vocab_size": 163840, "n_group": 1, "topk_group": 1}
    settings = AutoConfig.for_model("deepseek_v3", **sizes).to_dict() | {
        "model_type": "kimi_k2",
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }
    Path("config.json").write_text(json.dumps(settings))
    result = tq("plan", ".", *GPUS, 16, "--json", "plan.json")
    assert result.exit_code == 0, result.output
    figures = json.loads(Path("plan.json").read_text())
    assert figures["caches"][0]["bytes_per_token"] == 61 * 1152
    assert 16 * (0.9 * (80 << 30) - figures["cache_bytes"]) == pytest.approx(1.03e12, 0.01)


def test_a_single_group_of_mamba_heads_is_held_by_every_gpu():
    sizes = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 32, "mamba_d_ssm": 128}
    layer = cache_shapes(AutoConfig.for_model("falcon_h1", **sizes), gpus=2).recurrent[0]
    assert layer.state_bytes == 2 * (3 * (64 + 2 * 32) + 64 * 32)


@pytest.mark.parametrize(("kind", "limits"), [("linear", [8192, 8192]), ("yarn", [8192, 2048])])
def test_the_limit_counts_rope_scaling_as_each_engine_does(kind, limits):
    config = AutoConfig.for_model("llama", rope_parameters={"rope_type": kind, "factor": 4.0})
    assert [context_limit(config, engine) for engine in ("transformers", "vllm")] == limits


@pytest.mark.parametrize(
    ("kind", "settings", "flags", "message"),
    [
        ("llama", {}, ["--memory", "lots"], "'lots' is not a size"),
        ("llama", {}, ["--memory", "1,5GiB"], "'1,5GiB' is not a size"),
        ("llama", {}, ["--memory", "80GiB", "--reserved", "1 500MB"], "'1 500MB' is not a size"),
        ("llama", {}, [*GPUS, 3], "cannot split 11008 MLP channels over 3 GPUs"),
        ("llama", {}, [*GPUS, 64], "cannot split 32 attention heads"),
        (
            "llama",
            {"num_attention_heads": 24, "hidden_size": 3072, "num_key_value_heads": 6},
            [*GPUS, 4],
            "cannot split 6 KV heads",
        ),
        ("qwen3_5_text", {"linear_num_key_heads": 2}, [*GPUS, 4], "2 groups of recurrent heads"),
        ("llama", {"quantization_config": AWQ}, [*GPUS, 4], "cannot split 86 groups of 128 inputs"),
        ("llama", {"quantization_config": AWQ}, ["--reserved", 0, *GPUS, 4], "86 groups"),
        (
            "llama",
            {"quantization_config": compressed_tensors(targets=["other"])},
            ["--memory", "24GiB"],
            "matches none of its layers",
        ),
        ("llama", {}, ["--memory", "24"], "leaves no KV cache"),
        ("llama", {}, ["--memory", "24GiB", "--context", "8k"], "past the model's limit of 2048"),
        (
            "llama",
            {"quantization_config": {"quant_method": "new"}},
            ["--memory", "9GB"],
            "give --reserved",
        ),
        ("llama4_text", {}, ["--memory", "24GiB"], "does not support the attention of llama4"),
    ],
)
def test_refusals(refusal, kind, settings, flags, message):
    AutoConfig.for_model(kind, **settings).save_pretrained("model")
    assert message in refusal("plan", "model", *flags)


def test_tq_calibrate_saves_a_profile_for_transformers(tq, tiny):
    result = tq("calibrate", tiny, "-o", "saved.safetensors", "--engine", "transformers")
    assert result.exit_code == 0, (result.output, result.exception)
    model = AutoModelForCausalLM.from_pretrained(tiny).to(
        "cuda" if torch.cuda.is_available() else "cpu"
    )
    assert TurboQuantCache(model, profile="saved.safetensors").profile.layers.keys() == {0, 1}
