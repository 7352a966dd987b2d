"""From vLLM's description of a step to the kernels' batches."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)

from tq_cache.prefill import Chunks
from tq_cache.prefill_cost import AttentionShape, first_for_engine
from tq_kernels import PAGE_TOKENS, Batch
from tq_vllm.config import read_options


class Part(NamedTuple):
    """Consecutive requests of a step: decodes, prefills on the codes, or an engine's `chunks`."""

    rows: slice
    batch: Batch
    decodes: bool
    chunks: Chunks | None


@dataclass(eq=False)
class Metadata:
    """One KV cache group's view of a step."""

    common: CommonAttentionMetadata
    table: torch.Tensor
    decode_tokens: int = 1
    exact_starts: torch.Tensor | None = None
    _parts: dict[Any, list[Part]] = field(default_factory=dict)

    num_decode_tokens = 0
    """Read by vLLM's MLA layer."""

    def parts(
        self, recent: "Metadata", sinks: "Metadata", shape: AttentionShape | None
    ) -> list[Part]:
        """`shape` is the layer's, if it has a prefill engine."""
        if (recent, sinks, shape) not in self._parts:
            self._parts[recent, sinks, shape] = self._split(recent, sinks, shape)
        return self._parts[recent, sinks, shape]

    def _split(
        self, recent: "Metadata", sinks: "Metadata", shape: AttentionShape | None
    ) -> list[Part]:
        common, exact_starts = self.common, recent.exact_starts
        assert exact_starts is not None
        starts = common.query_start_loc_cpu[: common.num_reqs + 1].tolist()
        counts = [end - start for start, end in itertools.pairwise(starts)]
        decodes = next((i for i, n in enumerate(counts) if n > self.decode_tokens), len(counts))
        on_codes, old = len(counts), []
        if shape is not None and decodes < len(counts):
            # This bound is exact only for a prefill, which has no speculative tokens in flight.
            ends = common.seq_lens_cpu_upper_bound[: len(counts)].tolist()
            old = [end - count for end, count in zip(ends, counts, strict=True)]
            prefills = 1 + max(
                (i for i, n in enumerate(counts) if n <= self.decode_tokens), default=-1
            )
            on_codes = prefills + first_for_engine(shape, old[prefills:], counts[prefills:])

        def part(low: int, high: int) -> Part:
            batch = Batch(
                common.query_start_loc[low : high + 1],
                common.seq_lens[low:high],
                exact_starts[low:high],
                self.table[low:high],
                recent.table[low:high],
                sinks.table[low:high],
                max(1, *counts[low:high]),
            )
            if low < on_codes:
                # A captured graph must cover the padding, where a replay may have real tokens.
                end = common.num_actual_tokens if high == len(counts) else starts[high]
                return Part(slice(starts[low], end), batch, low < decodes, None)
            chunks = Chunks(batch, tuple(old[low:high]), tuple(counts[low:high]))
            return Part(slice(starts[low], starts[high]), batch, False, chunks)

        bounds = itertools.pairwise((0, decodes, on_codes, len(counts)))
        return [part(low, high) for low, high in bounds if low < high]


class PageGrid(NamedTuple):
    """A block holds `pages` pages for each head. Tables address them in `unit` bytes."""

    pages: int
    page_stride: int
    block_stride: int
    unit: int

    @classmethod
    def of(cls, pool: torch.Tensor) -> "PageGrid":
        """From vLLM's view of a layer: uint8 `[blocks, ..., block_tokens, token_bytes]`."""
        pages, block_stride = pool.shape[-2] // PAGE_TOKENS, pool.stride(0)
        page_stride = math.prod(pool.shape[1:]) // pages
        unit = math.gcd(page_stride, block_stride) if pages > 1 else block_stride
        return cls(pages, page_stride, block_stride, unit)

    def view(self, pool: torch.Tensor, heads: int) -> torch.Tensor:
        """`[addresses, heads, page_bytes]`. Rows overlap, and a table names only real pages."""
        last = (len(pool) - 1) * self.block_stride + (self.pages - 1) * self.page_stride
        page_bytes = self.page_stride // heads
        return pool.as_strided(
            (last // self.unit + 1, heads, page_bytes), (self.unit, page_bytes, 1)
        )


class Builder(AttentionMetadataBuilder):
    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: Any
    ) -> AttentionCGSupport:
        """The baseline presets encode in PyTorch, which reads lengths on the host."""
        if read_options(vllm_config).preset.method == "shaped":
            return AttentionCGSupport.UNIFORM_BATCH
        return AttentionCGSupport.NEVER

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any
    ) -> Metadata:
        return Metadata(common_attn_metadata, common_attn_metadata.block_table_tensor)


class PagesBuilder(Builder):
    """Turns a table of blocks into one of pages."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._decode_tokens = max_decode_query_len(self.vllm_config)
        self._pages = torch.arange(
            self.kv_cache_spec.block_size // PAGE_TOKENS, dtype=torch.int32, device=self.device
        )
        # CUDA graphs replay with the address they were captured with.
        columns = math.ceil(
            self.vllm_config.model_config.max_model_len / self.kv_cache_spec.block_size
        )
        requests = self.vllm_config.scheduler_config.max_num_seqs if len(self._pages) > 1 else 0
        self._table = self._pages.new_zeros(requests, columns, len(self._pages))

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any
    ) -> Metadata:
        table = common_attn_metadata.block_table_tensor
        if len(self._pages) > 1:
            layers = self.vllm_config.compilation_config.static_forward_context
            grid = PageGrid.of(layers[self.layer_names[0]].kv_cache)
            blocks = table[:, : self._table.shape[1], None]
            table = torch.add(
                self._pages * (grid.page_stride // grid.unit),
                blocks,
                alpha=grid.block_stride // grid.unit,
                out=self._table[: blocks.shape[0], : blocks.shape[1]],
            ).flatten(1)
        return Metadata(common_attn_metadata, table, self._decode_tokens)


class RecentBuilder(Builder):
    """Also finds where each request's exact window starts: after the last null block in it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.vllm_config
        window = min(read_options(config).preset.window, config.model_config.max_model_len)
        self._reach, self._block_size = window - 1, self.kv_cache_spec.block_size
        self._columns = torch.arange(self._reach // self._block_size + 2, device=self.device)
        self._exact_starts = torch.zeros(
            config.scheduler_config.max_num_batched_tokens, dtype=torch.int32, device=self.device
        )

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any
    ) -> Metadata:
        common, size = common_attn_metadata, self._block_size
        table, requests = common.block_table_tensor[: common.num_reqs], common.num_reqs
        counts = common.query_start_loc[: requests + 1].diff()
        start = (common.seq_lens[:requests] - counts)[:, None]
        first = (start - self._reach).clamp_min(0)
        columns = first // size + self._columns
        null = table.gather(1, columns.clamp_max(table.shape[1] - 1)) == 0
        after = torch.where(null & (columns * size < start), (columns + 1) * size, first)
        exact_starts = self._exact_starts[:requests]
        exact_starts.copy_(after.minimum(start).amax(1))
        return Metadata(common, table, exact_starts=exact_starts)
