"""Qwen3.5 with its multi-token prediction (MTP) head, through vLLM's CUDA worker.

The target model has one gated delta net layer and two compressed attention layers. The draft layer
keeps an uncompressed cache in the same block pool, and uses vLLM's FlashAttention backend.
"""

import pytest
import qwen_kernels
import scenarios
import torch
from driving import assert_no_leak, generate, metric, tokens
from families import FAMILIES
from safetensors.torch import load_file, save_file

# With fewer attention layers or shorter requests, compression would save nothing beside the draft
# layer's cache, and the engine would refuse to start.
SHAPE = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "mtp_num_hidden_layers": 1,
    "max_position_embeddings": 16384,
}


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    qwen_kernels.install(monkeypatch)


def add_mtp_head(folder):
    """transformers has no such head. This one reuses the weights of an attention layer."""
    path, prefix = f"{folder}/model.safetensors", "layers.1."
    weights = load_file(path)
    head = {
        f"mtp.layers.0.{name.partition(prefix)[2]}": weight.clone()
        for name, weight in weights.items()
        if prefix in name
    }
    hidden_size = len(head["mtp.layers.0.input_layernorm.weight"])
    head["mtp.fc.weight"] = 0.1 * torch.randn(hidden_size, 2 * hidden_size).bfloat16()
    for norm in "norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding":
        head[f"mtp.{norm}.weight"] = torch.zeros(hidden_size, dtype=torch.bfloat16)
    save_file(weights | head, path)


def test_hybrid_with_mtp(engine):
    kind, settings = FAMILIES["gated-delta-net"]
    # A random head's drafts would all be rejected, so vLLM is told to accept them at random.
    speculation = {
        "method": "mtp",
        "num_speculative_tokens": 2,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": [0.6, 0.3],
    }
    with engine(
        kind,
        settings | SHAPE,
        edit_checkpoint=add_mtp_head,
        speculative_config=speculation,
        disable_log_stats=False,
        max_num_seqs=2,
    ) as (llm, reference):
        scenarios.assert_cuda_defaults(llm)
        prompt = tokens(330, seed=0)
        with scenarios.counting_replays(llm) as replays:
            requests = generate(llm, [tokens(5, seed=1), prompt], steps=7)
            (hit,) = generate(llm, [prompt + tokens(3, seed=2)], steps=3)
        assert replays["full"] > 0
        assert replays["other"] > 0
        assert hit.num_cached_tokens > 0
        accepted = metric(llm, "spec_decode_num_accepted_tokens")
        assert 0 < accepted < metric(llm, "spec_decode_num_draft_tokens")
        scenarios.assert_close([*requests, hit], reference)
        assert_no_leak(llm)
        scenarios.check_that_replays_read_the_pages(llm, reference)
