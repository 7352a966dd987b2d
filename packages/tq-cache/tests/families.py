"""Settings for a tiny model of each family, laid over `TINY`. An ellipsis removes one."""

TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}

SLIDING = 200
_FULL_HEADS = {"head_dim": ..., "num_key_value_heads": ...}
_ALTERNATING = {"sliding_window": SLIDING, "layer_types": ["sliding_attention", "full_attention"]}
_MLA = {
    "head_dim": ...,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24,
    "v_head_dim": 40,
    "first_k_dense_replace": 2,
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 32}
_SHARED = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": SLIDING,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": 256,
    "hidden_size_per_layer_input": 8,
}

FAMILIES = {
    "llama": {"num_key_value_heads": 4, "head_dim": 80},
    "qwen2": {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 112},
    "qwen3": {},
    "granite": {"attention_multiplier": 0.3},
    # Partial RoPE, and none
    "phi": {"partial_rotary_factor": 0.5},
    "gpt_neox": _FULL_HEADS,
    "gpt2": _FULL_HEADS,
    "opt": {**_FULL_HEADS, "ffn_dim": 64, "word_embed_proj_dim": 64, "init_std": 0.15},
    "smollm3": {"no_rope_layers": [1, 0]},
    # Sliding windows, soft caps and learned sinks
    "mistral": {"sliding_window": SLIDING},
    "gemma2": {**_ALTERNATING, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 8},
    "gemma3_text": {**_ALTERNATING, "query_pre_attn_scalar": 32},
    "gpt_oss": {**_ALTERNATING, "num_local_experts": 2, "num_experts_per_tok": 2},
    # Keys and values of different sizes
    "mimo_v2_flash": {
        **_ALTERNATING,
        "head_dim": 192,
        "v_head_dim": 128,
        "num_key_value_heads": 1,
        "mlp_layer_types": ["dense"] * 2,
    },
    # Shared caches. Gemma 4 also mixes two head sizes.
    "gemma3n_text": {**_SHARED, "laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": {**_SHARED, "global_head_dim": 64},
    # MLA
    "deepseek_v2": {**_MLA, "q_lora_rank": None},
    "deepseek_v3": _MLA,
    # Recurrent layers
    "qwen3_5_text": _DELTA_NET,
    "qwen3_next": {**_DELTA_NET, "mlp_only_layers": [0, 1]},
    "jamba": {
        "head_dim": ...,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 1,
        "mamba_d_state": 4,
        "use_mamba_kernels": False,
    },
    "lfm2": {"head_dim": ..., "layer_types": ["conv", "full_attention"]},
    "falcon_h1": {**_MAMBA_2, "mamba_d_ssm": 128},
}
