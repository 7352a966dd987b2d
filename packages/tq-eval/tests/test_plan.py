"""tq-vllm's tests hold the same figures to vLLM's real planner."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tq_cache.hf import TurboQuantCache
from tq_eval.planning.shapes import weight_bytes

LLAMA_8B = {
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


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
    ("kind", "settings", "flags", "message"),
    [
        ("llama", {}, ["--memory", "lots"], "'lots' is not a size"),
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
