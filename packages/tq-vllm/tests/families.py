"""Tiny random models of each family: transformers' name, and `save_checkpoint`'s settings."""

import os

DERIVED_HEADS = {"hidden_size": 128, "num_attention_heads": 2, "head_dim": ...}
SLIDING_THEN_FULL = {"sliding_window": 200, "layer_types": ["sliding_attention", "full_attention"]}
MLA = {
    "head_dim": ...,
    "num_key_value_heads": 4,
    "kv_lora_rank": 128,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
    "first_k_dense_replace": 2,
}
DEEPSEEK_HEADS = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
"""On CUDA, vLLM refuses an MLA layer unless one of its prefill backends takes its head sizes."""
if os.environ.get("TQ_TEST_GPU") == "1":
    MLA |= DEEPSEEK_HEADS


def heavy_sinks(model):
    for layer in model.model.layers:
        layer.self_attn.sinks.normal_(5, 1)


def loud_attention(model):
    """Its output gate halves what attention adds."""
    model.model.layers[1].self_attn.o_proj.weight.mul_(3)


def mild_queries(model):
    """Gemma 4 has no softmax scale, so that unit norms would make attention a hard choice."""
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.fill_(0.1)


FAMILIES = {
    "mla": ("deepseek_v3", MLA),
    "mla-v2": ("deepseek_v2", MLA | {"q_lora_rank": None}),
    "sliding": ("mistral", {"sliding_window": 200}),
    "soft-cap": (
        "gemma2",
        SLIDING_THEN_FULL | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    ),
    "gemma3": ("gemma3_text", SLIDING_THEN_FULL),
    "learned-sinks": (
        "gpt_oss",
        SLIDING_THEN_FULL
        | {"num_local_experts": 2, "num_experts_per_tok": 2, "adjust": heavy_sinks},
    ),
    "partial-rope": ("phi", {"partial_rotary_factor": 0.5, **DERIVED_HEADS}),
    "no-rope": (
        "opt",
        {
            "hidden_size": 128,
            "num_attention_heads": 2,
            "ffn_dim": 64,
            "head_dim": ...,
            "num_key_value_heads": ...,
            "init_std": 0.1,
        },
    ),
    "shared-kv": (
        "gemma4_text",
        {
            "num_hidden_layers": 4,
            "sliding_window": 200,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "global_head_dim": 128,
            "vocab_size_per_layer_input": 256,
            "hidden_size_per_layer_input": 16,
            "adjust": mild_queries,
        },
    ),
    "convolution": (
        "lfm2",
        {
            **DERIVED_HEADS,
            "num_hidden_layers": 3,
            "layer_types": ["conv", "full_attention", "conv"],
            "block_auto_adjust_ff_dim": False,
            "conv_dim": 128,
            "block_dim": 128,
        },
    ),
    "gated-delta-net": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 64,
            "adjust": loud_attention,
        },
    ),
    "mamba2": (
        "granitemoehybrid",
        {
            **DERIVED_HEADS,
            "layer_types": ["mamba", "attention"],
            "mamba_n_heads": 4,
            "mamba_d_state": 16,
            "mamba_chunk_size": 64,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 64,
            "attention_multiplier": 0.125,
        },
    ),
}


def save_checkpoint(folder, kind="llama", adjust=None, **settings):
    """Save a tiny random model, with weights large enough for attention to matter.

    `adjust` may change the model before it is saved. A setting of `...` removes a default.
    """
    # These import Triton, which must wait until a conftest.py has chosen how kernels are run.
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    defaults = {
        "vocab_size": 256,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 1024,
        "initializer_range": 0.1,
        "pad_token_id": 0,
    }
    torch.manual_seed(0)
    settings = {name: x for name, x in (defaults | settings).items() if x is not ...}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
    if adjust:
        with torch.no_grad():
            adjust(model)
    model.save_pretrained(folder)
    return str(folder)
