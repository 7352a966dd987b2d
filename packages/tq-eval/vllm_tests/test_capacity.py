"""Real models' cache shapes under vLLM's real planner, against its own plan for bfloat16.

The models are as narrow as may be, since only the shapes of their caches matter.
"""

import pytest
import torch
from families import FAMILIES, MLA
from transformers import AutoConfig
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

from tq_cache import PRESETS
from tq_cache.capture.profile import LayerStatistics, Profile
from tq_core import Statistics
from tq_eval.plan.capacity import Planner
from tq_eval.plan.shapes import cache_shapes

MEMORY, STEP_TOKENS, CONTEXTS = 40 << 30, 2048, (1024, 32768, 131072)
SHAPES = {
    "Llama-3.1-8B": (
        "llama",
        {
            "num_hidden_layers": 32,
            "num_attention_heads": 8,
            "num_key_value_heads": 8,
            "head_dim": 128,
        },
    ),
    "DeepSeek-V2-Lite": (
        "deepseek_v2",
        MLA
        | {
            "num_hidden_layers": 27,
            "first_k_dense_replace": 27,
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
        },
    ),
    "Qwen3.5-9B": (
        "qwen3_5_text",
        {
            "num_hidden_layers": 32,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "mamba_ssm_dtype": "float32",
        },
    ),
    "mamba2": FAMILIES["mamba2"],
    "convolution": FAMILIES["convolution"],
    "Gemma-3-12B": (
        "gemma3_text",
        {
            "num_hidden_layers": 48,
            "num_attention_heads": 2,
            "head_dim": 256,
            "sliding_window": 1024,
        },
    ),
}


def uneven_profile(runner, layers, identity, *_):
    """Calibration would take minutes. Layers differ in cost, so that they differ in bits."""

    def statistics(like, cost):
        eye = torch.eye(like.shape[2]).repeat(like.shape[1], 1, 1)
        return Statistics(torch.zeros(like.shape[1:]), eye, cost * eye)

    found = {
        number: LayerStatistics(
            *(statistics(x, 3.0 ** (number % 6)) for x in layer.blank_token("cpu")[1:])
        )
        for number, layer in layers.items()
    }
    return Profile(identity, found), "made up"


@pytest.fixture
def capacity(engine, monkeypatch):
    """Tokens held at each context length, with two steps in flight as on a GPU."""
    monkeypatch.setattr("tq_vllm.worker.find_profile", uneven_profile)
    monkeypatch.setattr(VllmConfig, "max_concurrent_batches", 2)

    def measure(folder, dtype):
        settings = {
            "dtype": "bfloat16",
            "max_model_len": 2048,
            "max_num_batched_tokens": STEP_TOKENS,
            "kv_cache_memory_bytes": 1 << 29,
        }
        with engine(folder, kv_cache_dtype=dtype, **settings) as llm:
            config, core = llm.llm_engine.vllm_config, llm.llm_engine.engine_core.engine_core
            layers, held = core.model_executor.get_kv_cache_layer_configs(), {}
            for config.model_config.max_model_len in CONTEXTS:
                groups = get_global_kv_cache_groups(config, layers)
                plan, _ = plan_kv_cache(config, layers, [MEMORY], groups)
                held[config.model_config.max_model_len], _ = get_kv_cache_capacity(config, plan)
        return held

    return measure


@pytest.mark.parametrize(
    ("model", "targets"),
    [
        ("Llama-3.1-8B", {"tq4": 3.7, "tq3": 4.8, "tq2": 7}),
        ("DeepSeek-V2-Lite", {"tq4": 3.3}),
        ("Qwen3.5-9B", {"tq4": 2.7}),
        ("Gemma-3-12B", {"tq4": 3.7, "tq3": 4.6}),
        ("mamba2", dict.fromkeys(PRESETS, 2.5)),
        ("convolution", {"tq4": 3.3}),
    ],
)
def test_capacity_meets_its_target_and_tq_plan_foresees_it(capacity, save_model, model, targets):
    kind, settings = SHAPES[model]
    folder = save_model(kind, max_position_embeddings=max(CONTEXTS), **settings)
    planner = Planner(cache_shapes(AutoConfig.from_pretrained(folder)), STEP_TOKENS)
    rivals = ["bf16", "fp8"] if "Qwen" in model else ["bf16"]
    held = {name: capacity(folder, name.replace("bf16", "auto")) for name in (*rivals, *targets)}
    for cache, tokens in held.items():
        gains = {n: tokens[n] / held["bf16"][n] for n in CONTEXTS}
        print(model, cache, *(f"{n:,}: {gain:.2f}x" for n, gain in gains.items()))
        assert gains[32768] >= targets.get(cache, 1)
        # The plan leaves out vLLM's padding of the rivals' blocks, which shows in short requests.
        # And an engine started at Gemma's window, unlike this one, would not slide.
        for n in CONTEXTS[cache in rivals or "Gemma" in model :]:
            assert MEMORY / planner.request_bytes(cache, n) * n == pytest.approx(tokens[n], 0.05)
