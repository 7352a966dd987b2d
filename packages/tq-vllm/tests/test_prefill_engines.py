"""With a GPU these are the real libraries. Without, calls are bound to the real signatures."""

import ast
import inspect
import math
import sys
import types
from pathlib import Path

import pytest
import torch
import vllm
from driving import ON_GPU, QUANTIZATION, distance, distributions, generate, tokens
from families import DEEPSEEK_HEADS, FAMILIES
from transformers import AutoModelForCausalLM

from tq_cache.score import prefill, prefill_cost
from tq_kernels import Scoring

FLASH_ATTENTION = Path(vllm.__file__).parent / "vllm_flash_attn/flash_attn_interface.py"


def flash_attention_definition():
    """Read from the source, since the module cannot be imported without its CUDA extension."""
    body = ast.parse(FLASH_ATTENTION.read_text()).body
    return next(f for f in body if getattr(f, "name", "") == "flash_attn_varlen_func")


def bind(signature, *args, **kwargs):
    call = signature.bind(*args, **kwargs)
    call.apply_defaults()
    return types.SimpleNamespace(**call.arguments)


def attend(q, k, v, starts, causal, scale, window_left, cap):
    assert all(x.stride(-1) == 1 for x in (q, k, v))
    assert all(
        s.dtype == torch.int32 and s[-1] == len(x) for s, x in zip(starts, (q, k), strict=True)
    )
    ragged = prefill.RaggedLengths(*(tuple(s.diff().tolist()) for s in starts), causal)
    return prefill.reference_engine(
        q, k, v, ragged, Scoring(scale, window_left + 1 or None, cap or None)
    )


@pytest.fixture
def libraries(monkeypatch):
    """Counts the stand-ins' calls by name."""
    calls = []
    if ON_GPU:
        return None
    import flashinfer.prefill

    definition, scope = flash_attention_definition(), {"DEFAULT_FA_VERSION": 2, "torch": torch}
    exec(ast.unparse(definition), scope)
    varlen = inspect.signature(scope[definition.name])

    def flash_attn_varlen_func(*args, **kwargs):
        a = bind(varlen, *args, **kwargs)
        calls.append("FLASH_ATTN")
        assert a.return_softmax_lse
        assert a.v.shape[-1] == a.k.shape[-1], "FlashAttention 2 has one head size"
        assert (a.max_seqlen_q, a.max_seqlen_k) == (
            a.cu_seqlens_q.diff().max(),
            a.cu_seqlens_k.diff().max(),
        )
        starts, (left, _) = (a.cu_seqlens_q, a.cu_seqlens_k), a.window_size or (-1, -1)
        out, lse = attend(a.q, a.k, a.v, starts, a.causal, a.softmax_scale, left, a.softcap)
        return out, lse.T.contiguous()

    real = flashinfer.BatchPrefillWithRaggedKVCacheWrapper

    class Wrapper:
        def __init__(self, *args, **kwargs):
            assert bind(inspect.signature(real), *args, **kwargs).kv_layout == "NHD"

        def plan(self, *args, **kwargs):
            calls.append("plan")
            self.planned = bind(inspect.signature(real.plan), self, *args, **kwargs)

        def run(self, *args, **kwargs):
            a, p = bind(inspect.signature(real.run), self, *args, **kwargs), self.planned
            calls.append("FLASHINFER")
            assert a.return_lse
            assert (*a.q.shape[1:], a.q.dtype) == (p.num_qo_heads, p.head_dim_qk, p.q_data_type)
            assert a.v.shape[1:] == (p.num_kv_heads, p.head_dim_vo)
            starts = p.qo_indptr, p.kv_indptr
            out, lse = attend(
                a.q, a.k, a.v, starts, p.causal, p.sm_scale, p.window_left, p.logits_soft_cap
            )
            # Its kernels write base 2, `[tokens, heads]`. The rest is the library's own code.
            return out, flashinfer.prefill._finish_lse(
                lse / math.log(2), a.lse_base, a.lse_layout, None
            )

    monkeypatch.setattr(flashinfer, "BatchPrefillWithRaggedKVCacheWrapper", Wrapper)
    module = types.SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func)
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", module)
    monkeypatch.setattr("vllm.v1.attention.backends.fa_utils.get_flash_attn_version", lambda: 2)
    return calls


def test_the_libraries_document_the_log_sum_exp_that_the_stand_ins_give():
    import flashinfer.prefill

    said = " ".join(ast.get_docstring(flash_attention_definition()).split())
    assert "softmax_lse [optional, if return_softmax_lse=True]: (nheads, total_q_seqlen)" in said
    assert "The logsumexp of each row of the matrix QK^T * scaling" in said
    assert (
        "Kernels write base-2 LSE as ``[tokens, heads]``" in flashinfer.prefill._finish_lse.__doc__
    )


@pytest.mark.parametrize("family", ["mla", "soft-cap", "learned-sinks"])
def test_every_engine_computes_the_same(engine, save_model, libraries, monkeypatch, family):
    monkeypatch.setattr(prefill, "SLAB_TOKENS", 128)
    # On so small a model, reading the history would never repay its launches.
    monkeypatch.setattr(prefill_cost, "engine_microseconds", lambda shape, old, new: 0)
    kind, settings = FAMILIES[family]
    # FlashInfer has MLA kernels for DeepSeek's head sizes only.
    folder = save_model(kind, **settings | (DEEPSEEK_HEADS if family == "mla" else {}))
    reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    results = []
    for backend in "TRITON_ATTN", "FLASH_ATTN", "FLASHINFER":
        arguments = {"attention_backend": backend, "dtype": "bfloat16" if ON_GPU else "float32"}
        with engine(folder, long_prefill_token_threshold=200, **arguments) as llm:
            ON_GPU or libraries.clear()
            requests = generate(llm, [tokens(590, 0), tokens(9, 1), tokens(350, 2)], steps=1)
        assert max(distance(request, reference) for request in requests) < QUANTIZATION
        results.append(torch.cat([distributions(request) for request in requests]))
        if not ON_GPU:
            assert set(libraries) - {"plan"} == {backend} - {"TRITON_ATTN"}
            assert libraries.count("plan") < max(1, libraries.count("FLASHINFER"))
    for result in results[1:]:
        assert (result - results[0]).square().mean().sqrt() < (0.05 if ON_GPU else 0.02)


def test_an_engine_that_computes_something_else_is_refused(engine, tiny, monkeypatch):
    def in_base_two(*arguments):
        output, lse = prefill.reference_engine(*arguments)
        return output, lse / math.log(2)

    from tq_vllm.score import engines

    monkeypatch.setitem(engines.ENGINES, "FlashInfer", lambda device: in_base_two)
    with (
        pytest.raises(
            ValueError, match=r"FlashInfer .* log-sum-exp differs.*Remove --attention-backend"
        ),
        engine(tiny, attention_backend="FLASHINFER"),
    ):
        pass
