"""Real models' cache shapes under vLLM's real planner, against its own plan for bfloat16.

The models are as narrow as may be, since only the shapes of their caches matter.
"""


import pytest
import torch
from families import MLA
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

from tq_cache.profile import LayerStatistics, Profile
from tq_core import Statistics

MEMORY = 40 << 30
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
        number: LayerStatistics(*(statistics(x, 2.0 ** (number % 5)) for x in layer.empty(1, "cpu")[1:]))
        for number, layer in layers.items()
    }
    return Profile(identity, found), "made up"


@pytest.fixture
def capacity(engine, monkeypatch):
    """Tokens held at each context length, with two steps in flight as on a GPU."""
    monkeypatch.setattr("tq_vllm.worker.find_profile", uneven_profile)
    monkeypatch.setattr(VllmConfig, "max_concurrent_batches", 2)

    def measure(folder, dtype, contexts):
        settings = {
            "dtype": "float16",
            "max_model_len": 2048,
            "max_num_batched_tokens": 2048,
            "kv_cache_memory_bytes": 1 << 29,
        }
        with engine(folder, kv_cache_dtype=dtype, **settings) as llm:
            config, core = llm.llm_engine.vllm_config, llm.llm_engine.engine_core.engine_core
            layers, held = core.model_executor.get_kv_cache_layer_configs(), []
            for config.model_config.max_model_len in contexts:
                groups = get_global_kv_cache_groups(config, layers)
                plan, _ = plan_kv_cache(config, layers, [MEMORY], groups)
                held.append(get_kv_cache_capacity(config, plan)[0])
                print(
                    dtype,
                    len(groups),
                    [g.block_size for g in groups][:9],
                    file=open("/tmp/res.txt", "a"),
                )
        return held

    return measure


@pytest.mark.parametrize(
    ("model", "targets"),
    [
        ("Llama-3.1-8B", {"tq4": 3.7, "tq3": 4.8, "tq2": 7}),
        ("DeepSeek-V2-Lite", {"tq4": 3.3}),
        ("Qwen3.5-9B", {"tq4": 2.5}),
        ("Gemma-3-12B", {"tq4": 3.3}),
    ],
)
def test_capacity_at_32k(capacity, save_model, model, targets):
    kind, settings = SHAPES[model]
    folder, contexts = (
        save_model(kind, max_position_embeddings=1 << 17, **settings),
        (1024, 32768, 131072),
    )
    uncompressed = capacity(folder, "auto", contexts)
    for preset, target in targets.items():
        gains = [
            a / b for a, b in zip(capacity(folder, preset, contexts), uncompressed, strict=True)
        ]
        print(
            model,
            preset,
            *(f"{n:,}: {gain:.2f}x" for n, gain in zip(contexts, gains, strict=True)),
            file=open("/tmp/res.txt", "a"),
        )
        assert gains[1] >= target
