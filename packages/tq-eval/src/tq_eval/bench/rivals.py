"""Decode attention by others, over random data. Each builder returns one call on fresh memory."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

Call = Callable[[], object]

_BLOCK_TOKENS = 16
BUILTIN = "vLLM turboquant_4bit_nc"


class Case(NamedTuple):
    batch: int
    tokens: int
    head_dim: int
    kv_heads: int = 8
    group: int = 4
    longest: int | None = None
    """If given, the first request has this many tokens instead."""

    @property
    def lengths(self) -> list[int]:
        return [self.longest or self.tokens] + [self.tokens] * (self.batch - 1)

    @property
    def elements(self) -> int:
        return 2 * sum(self.lengths) * self.kv_heads * self.head_dim

    def __str__(self) -> str:
        heads = f"{self.kv_heads * self.group}/{self.kv_heads}"
        sizes = f"{self.batch} x {self.tokens:,}"
        if self.longest:
            sizes = f"{self.longest:,} and {self.batch - 1} x {self.tokens:,}"
        return f"{sizes} tokens, {heads} heads of {self.head_dim}"


def _queries(case: Case, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(
        case.batch, case.kv_heads * case.group, case.head_dim, device=device, dtype=dtype
    )


def _blocks(case: Case, device: torch.device) -> torch.Tensor:
    count = case.batch * case.tokens // _BLOCK_TOKENS
    return torch.randperm(count, dtype=torch.int32, device=device).view(case.batch, -1)


def sdpa(case: Case, device: torch.device, dtype: torch.dtype, backend: SDPBackend) -> Call:
    """With the query group folded into the query length, so that keys are read once."""
    query = _queries(case, device, dtype).unflatten(1, (case.kv_heads, case.group))
    shape = (2, case.batch, case.kv_heads, case.tokens, case.head_dim)
    keys, values = torch.empty(shape, device=device, dtype=dtype).uniform_(-1, 1)

    def call() -> torch.Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(query, keys, values)

    return call


def flashinfer(case: Case, device: torch.device, dtype: torch.dtype) -> Call:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    query, blocks = _queries(case, device), _blocks(case, device)
    shape = (blocks.numel(), 2, case.kv_heads, _BLOCK_TOKENS, case.head_dim)
    pages = torch.randn(shape, device=device, dtype=torch.bfloat16).to(dtype)
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device=device)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True)
    wrapper.plan(
        torch.arange(0, blocks.numel() + 1, blocks.shape[1], dtype=torch.int32, device=device),
        blocks.flatten(),
        torch.full_like(blocks[:, 0], _BLOCK_TOKENS),
        query.shape[1],
        case.kv_heads,
        case.head_dim,
        _BLOCK_TOKENS,
        q_data_type=query.dtype,
        kv_data_type=dtype,
    )
    return functools.partial(wrapper.run, query, pages)


def builtin(case: Case, device: torch.device) -> functools.partial[object]:
    from vllm.model_executor.layers.quantization.turboquant.config import TurboQuantConfig
    from vllm.v1.attention.ops.triton_turboquant_decode import triton_turboquant_decode_attention

    config, blocks = (
        TurboQuantConfig.from_cache_dtype("turboquant_4bit_nc", case.head_dim),
        _blocks(case, device),
    )
    shape = (blocks.numel(), _BLOCK_TOKENS, case.kv_heads, config.slot_size_aligned)
    rotation = torch.eye(case.head_dim, device=device)
    return functools.partial(
        triton_turboquant_decode_attention,
        query=_queries(case, device),
        kv_cache=torch.randint(0x40, shape, dtype=torch.uint8, device=device),
        block_table=blocks,
        seq_lens=torch.full_like(blocks[:, 0], case.tokens),
        Pi=rotation,
        PiT=rotation,
        centroids=torch.linspace(-1, 1, config.n_centroids, device=device),
        scale=case.head_dim**-0.5,
        mse_bits=config.key_mse_bits,
        key_packed_size=config.key_packed_size,
        value_quant_bits=config.effective_value_quant_bits,
        norm_correction=config.norm_correction,
    )


def present(case: Case, device: torch.device) -> Iterator[tuple[str, float, Callable[[], Call]]]:
    """Each rival that is installed: its name, its bytes per element, and its builder."""
    flash = SDPBackend.FLASH_ATTENTION
    if device.type != "cuda":
        for name, dtype in ("float32", torch.float32), ("bf16", torch.bfloat16):
            yield (
                f"{name} SDPA",
                dtype.itemsize,
                functools.partial(sdpa, case, device, dtype, flash),
            )
        return
    for name, backend in ("FlashAttention", flash), ("cuDNN", SDPBackend.CUDNN_ATTENTION):
        yield f"bf16 {name}", 2, functools.partial(sdpa, case, device, torch.bfloat16, backend)
    if importlib.util.find_spec("flashinfer"):
        for name, dtype in ("bf16", torch.bfloat16), ("fp8", torch.float8_e4m3fn):
            yield (
                f"{name} FlashInfer",
                dtype.itemsize,
                functools.partial(flashinfer, case, device, dtype),
            )
    if importlib.util.find_spec("vllm"):
        yield BUILTIN, 0.5, functools.partial(builtin, case, device)
