"""PyTorch stand-ins for kernels that the CUDA wheel lacks on a CPU. None is part of attention."""

import ctypes
from itertools import pairwise

import torch
import triton.language as tl
from torch.nn.functional import silu, softplus
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


def experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
    """gpt-oss's: gate and value interleaved, clamped, and with biases."""
    output.zero_()
    for expert in range(len(w1)):
        both = hidden_states @ w1[expert].T + self.w1_bias[expert]
        gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        result = ((up + 1) * gate * (1.702 * gate).sigmoid()) @ w2[expert].T + self.w2_bias[expert]
        output += result * (topk_weights * (topk_ids == expert)).sum(1, keepdim=True)


def convolve_one(x, states, weight, bias, activation, slots, *_):
    slots = slots.flatten()
    window = torch.cat([states[slots], x.view(len(x), -1, 1).to(states.dtype)], -1)
    states[slots] = window[..., 1:]
    result = (window * weight).sum(-1) + (0 if bias is None else bias)
    return x.copy_((silu(result) if activation else result).view_as(x))


def scan_one(state, x, dt, a, b, c, d):
    """One token of Mamba-2, with one group. `state [heads, dim, size]` is updated."""
    state.mul_((dt * a).exp()[:, None, None]).add_((dt[:, None] * x)[..., None] * b[0])
    return state @ c[0] + d[:, None] * x


def scan(out, states, x, dt, a, b, c, d, z, starts, chunk_states, chunk_starts):
    ends = [] if chunk_states is None else chunk_starts[1:].tolist()
    for state, (low, high) in zip(states, pairwise(starts.tolist()), strict=True):
        for t in range(low, high):
            out[t] = scan_one(state, x[t], dt[t], a, b[t], c[t], d)
            if t + 1 in ends:
                chunk_states[ends.index(t + 1)] = state


def scan_step(states, x, dt, a, b, c, d, z, dt_bias, _, slots, __, ___, out, *____):
    dt = softplus(dt + dt_bias)[..., 0]
    for t, slot in enumerate(slots.flatten().tolist()):
        out[t] = scan_one(states[slot], x[t], dt[t], a[:, 0, 0], b[t], c[t], d[:, 0])


def delta_rule(self, q, k, v, g, beta, initial_state, cu_seqlens, **_):
    """The gated delta rule over a prefill, with states `[sequences, heads, value_dim, key_dim]`."""
    q, k = (x[0].float().repeat_interleave(v.shape[2] // x.shape[2], 1) for x in (q, k))
    output, states = torch.empty_like(v), initial_state.float().clone()
    for state, (low, high) in zip(states, pairwise(cu_seqlens.tolist()), strict=True):
        for t in range(low, high):
            state *= g[0, t].exp()[:, None, None]
            surprise = v[0, t, :, :, None] - state @ k[t, :, :, None]
            state += beta[0, t, :, None, None] * surprise * k[t, :, None]
            output[0, t] = (state @ q[t, :, :, None])[..., 0] * q.shape[-1] ** -0.5
    return output, states


def int4_linear(self, layer, x, bias=None):
    """vLLM has by now reordered AWQ's codes: eight inputs to a word, or eight outputs' zeros."""
    shifts = 4 * torch.arange(8)[:, None]
    codes, zeros = (
        (w[:, None] >> shifts & 15).flatten(0, 1) for w in (layer.qweight, layer.qzeros)
    )
    groups = (codes.unflatten(0, (len(layer.scales), -1)) - zeros.T[:, None]) * layer.scales[
        :, None
    ]
    return (x.float() @ groups.flatten(0, 1).float()).to(x.dtype)


class Offloader(OffloadingWorker):
    """Copies whole blocks at once, where vLLM's own worker uses CUDA streams."""

    def __init__(self):
        self.kept, self.finished = {}, []

    def submit_store(self, job, device, host):
        for chunk, address, size in self._blocks(job, device, host):
            self.kept[chunk] = ctypes.string_at(address, size)
        return True

    def submit_load(self, job, host, device, expedited=False):
        for chunk, address, size in self._blocks(job, device, host):
            ctypes.memmove(address, self.kept[chunk], size)
        return True

    def _blocks(self, job, device, host):
        self.finished.append(TransferResult(job, success=True))
        return zip(
            host.chunk_ids.tolist(), device.ptrs.tolist(), device.sizes.tolist(), strict=True
        )

    def get_finished(self):
        finished, self.finished = self.finished, []
        return finished

    def wait(self, jobs):
        pass

    make_compute_wait = wait


def install(patch):
    from vllm.model_executor.kernels.linear.mixed_precision.cpu import CPUWNA16LinearKernel
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import ChunkGatedDeltaRule
    from vllm.third_party.flash_linear_attention.ops import fused_recurrent

    for name, stand_in in {
        "causal_conv1d_update_cpu_vec": convolve_one,
        "mamba_chunk_scan_fwd_cpu": scan,
        "selective_state_update_cpu": scan_step,
        "gelu_quick": None,
    }.items():
        patch.setattr(torch.ops._C, name, stand_in, raising=False)
    for owner, name, stand_in in (
        (CPUUnquantizedExperts, "process_weights_after_loading", lambda *_: None),
        (CPUUnquantizedExperts, "apply", experts),
        (CPUWNA16LinearKernel, "process_weights_after_loading", lambda *_: None),
        (CPUWNA16LinearKernel, "apply_weights", int4_linear),
        (ChunkGatedDeltaRule, "forward_native", delta_rule),
        (CPUOffloadingSpec, "get_worker", lambda *_: Offloader()),
        # These would choose yet other native kernels.
        (torch.cpu, "_is_amx_tile_supported", lambda: False),
        (torch.cpu, "_is_avx512_bf16_supported", lambda: False),
        # Triton's interpreter does not see through this alias.
        (fused_recurrent, "exp", lambda x: tl.exp(x)),
    ):
        patch.setattr(owner, name, stand_in)
