"""PyTorch stand-ins for kernels that only Qwen3.5 uses. None of them touches the KV cache."""

import natives
import torch
import triton.language as tl
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.model_executor.models.qwen3_next import Qwen3NextAttention
from vllm.third_party.flash_linear_attention.ops import fused_recurrent


def gemma_norm(x, weight, eps):
    return torch.rms_norm(x.float(), x.shape[-1:], 1 + weight.float(), eps).to(x.dtype)


def add_and_gemma_norm(x, residual, weight, eps):
    x.copy_(gemma_norm(residual.add_(x), weight, eps))


def gated_norm(x, z, weight, out, eps, head_v_dim, norm_before_gate, activation, **_):
    assert norm_before_gate
    assert activation in ("silu", "swish")
    heads = torch.rms_norm(
        x.float().unflatten(1, (-1, head_v_dim)), [head_v_dim], weight.float(), eps
    )
    out.copy_(heads.flatten(1) * torch.nn.functional.silu(z.float()))


def delta_rule(checkpoint_state=None, checkpoint_offsets=None, **call):
    """For the prefix cache, also saves each sequence's state after `checkpoint_offsets` tokens."""
    offsets = [] if checkpoint_offsets is None else checkpoint_offsets.tolist()
    for sequence, offset in enumerate(offsets):
        if offset:
            start = int(call["cu_seqlens"][sequence])
            prefix = {
                "initial_state": call["initial_state"][sequence, None],
                "cu_seqlens": torch.tensor([start, start + offset]),
            }
            _, states = natives.delta_rule(None, **call | prefix)
            checkpoint_state[sequence] = states[0]
    return natives.delta_rule(None, **call)


def install(patch):
    # FlashInfer's norms are CUDA code.
    patch.setattr("flashinfer.norm.gemma_rmsnorm", gemma_norm)
    patch.setattr("flashinfer.norm.gemma_fused_add_rmsnorm", add_and_gemma_norm)
    # The kernels of the chunked prefill tune themselves by timing runs on a GPU.
    patch.setattr(qwen_gdn_linear_attn, "fla_chunk_gated_delta_rule", delta_rule)
    # Triton's interpreter does not see through this alias.
    patch.setattr(fused_recurrent, "exp", lambda x: tl.exp(x))

    # Two kernels have a program for each token and head, and would take minutes to interpret.
    patch.setattr("vllm.models.qwen3_5.nvidia.model.fused_gdn_gated_rms_norm", gated_norm)
    usual = Qwen3NextAttention.__init__

    def without_fused_norm_and_rope(self, *args, **kwargs):
        usual(self, *args, **kwargs)
        self.use_fused_qk_norm_rope_gate = False

    patch.setattr(Qwen3NextAttention, "__init__", without_fused_norm_and_rope)
