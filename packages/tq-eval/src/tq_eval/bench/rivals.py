"""Sets up other libraries' decode attention on random data.

Each builder allocates fresh memory, and returns a call that runs one decode step on it.
"""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tq_eval.bench.kernel_cases import AttentionCase
from tq_eval.bench.timing import Call

_BLOCK_TOKENS = 16
BUILTIN = "vLLM turboquant_4bit_nc"


class Rival(NamedTuple):
    name: str
    element_bytes: float
    build: Callable[[], Call]


def _queries(
    case: AttentionCase, device: torch.device, dtype: torch.dtype = torch.bfloat16
) -> torch.Tensor:
    return torch.randn(case.batch, case.num_heads, case.head_dim, device=device, dtype=dtype)


def _block_table(case: AttentionCase, device: torch.device) -> torch.Tensor:
    count = case.batch * case.tokens // _BLOCK_TOKENS
    return torch.randperm(count, dtype=torch.int32, device=device).view(case.batch, -1)


def sdpa(
    case: AttentionCase, device: torch.device, dtype: torch.dtype, backend: SDPBackend
) -> Call:
    """Folds each KV head's queries into the query length, so that SDPA reads the keys once."""
    query = _queries(case, device, dtype).unflatten(1, (case.num_kv_heads, case.queries_per_kv))
    shape = (2, case.batch, case.num_kv_heads, case.tokens, case.head_dim)
    keys, values = torch.empty(shape, device=device, dtype=dtype).uniform_(-1, 1)

    def call() -> torch.Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(query, keys, values)

    return call


def flashinfer(case: AttentionCase, device: torch.device, dtype: torch.dtype) -> Call:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    query, block_table = _queries(case, device), _block_table(case, device)
    shape = (block_table.numel(), 2, case.num_kv_heads, _BLOCK_TOKENS, case.head_dim)
    pages = torch.randn(shape, device=device, dtype=torch.bfloat16).to(dtype)
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device=device)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True)
    wrapper.plan(
        torch.arange(
            0, block_table.numel() + 1, block_table.shape[1], dtype=torch.int32, device=device
        ),
        block_table.flatten(),
        torch.full_like(block_table[:, 0], _BLOCK_TOKENS),
        query.shape[1],
        case.num_kv_heads,
        case.head_dim,
        _BLOCK_TOKENS,
        q_data_type=query.dtype,
        kv_data_type=dtype,
    )
    return functools.partial(wrapper.run, query, pages)


def builtin(case: AttentionCase, device: torch.device) -> functools.partial[object]:
    from vllm.model_executor.layers.quantization.turboquant.config import TurboQuantConfig
    from vllm.v1.attention.ops.triton_turboquant_decode import triton_turboquant_decode_attention

    config = TurboQuantConfig.from_cache_dtype("turboquant_4bit_nc", case.head_dim)
    block_table = _block_table(case, device)
    shape = (block_table.numel(), _BLOCK_TOKENS, case.num_kv_heads, config.slot_size_aligned)
    rotation = torch.eye(case.head_dim, device=device)
    return functools.partial(
        triton_turboquant_decode_attention,
        query=_queries(case, device),
        kv_cache=torch.randint(0x40, shape, dtype=torch.uint8, device=device),
        block_table=block_table,
        seq_lens=torch.full_like(block_table[:, 0], case.tokens),
        Pi=rotation,
        PiT=rotation,
        centroids=torch.linspace(-1, 1, config.n_centroids, device=device),
        scale=case.head_dim**-0.5,
        mse_bits=config.key_mse_bits,
        key_packed_size=config.key_packed_size,
        value_quant_bits=config.effective_value_quant_bits,
        norm_correction=config.norm_correction,
    )


def installed(case: AttentionCase, device: torch.device) -> Iterator[Rival]:
    """Yields the rivals that are installed and can run on the device."""
    flash = SDPBackend.FLASH_ATTENTION
    if device.type != "cuda":
        for name, dtype in ("float32", torch.float32), ("bf16", torch.bfloat16):
            build = functools.partial(sdpa, case, device, dtype, flash)
            yield Rival(f"{name} SDPA", dtype.itemsize, build)
        return
    for name, backend in ("FlashAttention", flash), ("cuDNN", SDPBackend.CUDNN_ATTENTION):
        build = functools.partial(sdpa, case, device, torch.bfloat16, backend)
        yield Rival(f"bf16 {name}", torch.bfloat16.itemsize, build)
    if importlib.util.find_spec("flashinfer"):
        for name, dtype in ("bf16", torch.bfloat16), ("fp8", torch.float8_e4m3fn):
            build = functools.partial(flashinfer, case, device, dtype)
            yield Rival(f"{name} FlashInfer", dtype.itemsize, build)
    if importlib.util.find_spec("vllm"):
        yield Rival(BUILTIN, 0.5, functools.partial(builtin, case, device))
