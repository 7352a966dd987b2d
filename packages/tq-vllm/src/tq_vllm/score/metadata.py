"""Builds the kernels' batches from vLLM's description of a step."""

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

from tq_cache.layer import LayerShape
from tq_cache.score.prefill import Chunks
from tq_cache.score.prefill_cost import first_for_engine
from tq_kernels import PAGE_TOKENS, Batch
from tq_vllm.options import read_options
from tq_vllm.store.pools import PageGrid


class SubBatch(NamedTuple):
    """Consecutive requests of a step, whose tokens are `rows` of the step's tensors."""

    rows: slice
    batch: Batch
    is_decode: bool


class StepSplit(NamedTuple):
    """A step's requests are decodes, then prefills on the codes, then prefills on the engine."""

    on_codes: list[SubBatch]
    on_engine: tuple[slice, Chunks] | None
    prefills: list[SubBatch]
    """These are the prefills of both kinds, whose tokens are stored before any request attends."""


@dataclass(eq=False)
class Metadata:
    """One KV cache group's view of a step."""

    common: CommonAttentionMetadata
    block_table: torch.Tensor
    max_decode_query_len: int = 1
    exact_starts: torch.Tensor | None = None
    _splits: dict[Any, StepSplit] = field(default_factory=dict)

    # vLLM's MLA layer reads these. Told of no decodes, it passes every token to `forward_mha`.
    num_decodes = num_prefills = num_decode_tokens = 0

    @property
    def num_actual_tokens(self) -> int:
        return self.common.num_actual_tokens

    def split(self, recent: "Metadata", sinks: "Metadata", shape: LayerShape | None) -> StepSplit:
        """Layers that are alike share the result. `shape` is None without a prefill engine."""
        if (recent, sinks, shape) not in self._splits:
            self._splits[recent, sinks, shape] = self._split(recent, sinks, shape)
        return self._splits[recent, sinks, shape]

    def _split(self, recent: "Metadata", sinks: "Metadata", shape: LayerShape | None) -> StepSplit:
        common, exact_starts = self.common, recent.exact_starts
        assert exact_starts is not None
        num_reqs = common.num_reqs
        starts = common.query_start_loc_cpu[: num_reqs + 1].tolist()
        query_lens = [end - start for start, end in itertools.pairwise(starts)]
        is_decode = [length <= self.max_decode_query_len for length in query_lens]
        first_prefill = is_decode.index(False) if False in is_decode else num_reqs

        first_on_engine, context_lens = num_reqs, []
        if shape is not None and first_prefill < num_reqs:
            # This bound is exact only for a prefill, which has no speculative tokens in flight.
            seq_lens = common.seq_lens_cpu_upper_bound[:num_reqs].tolist()
            context_lens = [total - new for total, new in zip(seq_lens, query_lens, strict=True)]
            after_decodes = max((i + 1 for i in range(num_reqs) if is_decode[i]), default=0)
            first_on_engine = after_decodes + first_for_engine(
                shape, context_lens[after_decodes:], query_lens[after_decodes:]
            )

        def sub_batch(first: int, end: int, end_row: int) -> SubBatch:
            batch = Batch(
                common.query_start_loc[first : end + 1],
                common.seq_lens[first:end],
                exact_starts[first:end],
                self.block_table[first:end],
                recent.block_table[first:end],
                sinks.block_table[first:end],
                max(1, *query_lens[first:end]),
            )
            return SubBatch(slice(starts[first], end_row), batch, first < first_prefill)

        on_codes = []
        for first, end in (0, first_prefill), (first_prefill, first_on_engine):
            if first < end:
                # A captured graph must cover the padding, where a replay may have real tokens.
                end_row = common.num_actual_tokens if end == num_reqs else starts[end]
                on_codes.append(sub_batch(first, end, end_row))
        prefills = [part for part in on_codes if not part.is_decode]
        if first_on_engine == num_reqs:
            return StepSplit(on_codes, None, prefills)
        last = sub_batch(first_on_engine, num_reqs, starts[num_reqs])
        chunks = Chunks(
            last.batch, tuple(context_lens[first_on_engine:]), tuple(query_lens[first_on_engine:])
        )
        return StepSplit(on_codes, (last.rows, chunks), [*prefills, last])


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
    """Turns vLLM's block table into a page table, since a block may hold several pages."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._max_decode_query_len = max_decode_query_len(self.vllm_config)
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
        return Metadata(common_attn_metadata, table, self._max_decode_query_len)


class RecentBuilder(Builder):
    """Finds where each request's exact window starts, which is after its last null block."""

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
