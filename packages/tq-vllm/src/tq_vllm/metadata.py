"""From vLLM's description of a step to the kernels' batches."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from tq_cache import PRESETS
from tq_kernels import Batch
from tq_vllm.config import read_options


@dataclass(eq=False)
class Metadata:
    """One KV cache group's view of a step."""

    common: CommonAttentionMetadata
    exact_starts: torch.Tensor | None = None
    _parts: dict[Any, list[tuple[slice, Batch]]] = field(default_factory=dict)

    def parts(self, recent: "Metadata", sinks: "Metadata") -> list[tuple[slice, Batch]]:
        """Token rows and their batch: leading decodes, then the rest, which take larger tiles."""
        if (recent, sinks) not in self._parts:
            assert recent.exact_starts is not None
            common = self.common
            starts = common.query_start_loc_cpu[: common.num_reqs + 1].tolist()
            counts = [end - start for start, end in itertools.pairwise(starts)]
            decodes = next((i for i, count in enumerate(counts) if count > 1), len(counts))
            # A captured graph must cover the padding, where a later replay may have real tokens.
            ends = [*starts[:-1], common.num_actual_tokens]
            self._parts[recent, sinks] = [
                (
                    slice(starts[low], ends[high]),
                    Batch(
                        common.query_start_loc[low : high + 1],
                        common.seq_lens[low:high],
                        recent.exact_starts[low:high],
                        common.block_table_tensor[low:high],
                        recent.common.block_table_tensor[low:high],
                        sinks.common.block_table_tensor[low:high],
                        max(1, *counts[low:high]),
                    ),
                )
                for low, high in ((0, decodes), (decodes, len(counts)))
                if low < high
            ]
        return self._parts[recent, sinks]


class Builder(AttentionMetadataBuilder):
    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: Any
    ) -> AttentionCGSupport:
        """The baseline presets encode in PyTorch, which reads lengths on the host."""
        preset = PRESETS.get(vllm_config.cache_config.cache_dtype)
        if preset and preset.method == "shaped":
            return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        return AttentionCGSupport.NEVER

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any
    ) -> Metadata:
        return Metadata(common_attn_metadata)


class RecentBuilder(Builder):
    """Also finds where each request's exact window starts: after the last null block in it."""

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        window = min(
            read_options(vllm_config).preset.window, vllm_config.model_config.max_model_len
        )
        self._reach, self._block_size = window - 1, kv_cache_spec.block_size
        self._columns = torch.arange(self._reach // self._block_size + 2, device=device)
        # CUDA graphs replay with the address they were captured with.
        self._exact_starts = torch.zeros(
            vllm_config.scheduler_config.max_num_batched_tokens, dtype=torch.int32, device=device
        )

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any
    ) -> Metadata:
        common, size = common_attn_metadata, self._block_size
        table, requests = common.block_table_tensor[: common.num_reqs], common.num_reqs
        start = (common.seq_lens[:requests] - common.query_start_loc[: requests + 1].diff())[
            :, None
        ]
        first = (start - self._reach).clamp_min(0)
        columns = first // size + self._columns
        null = table.gather(1, columns.clamp_max(table.shape[1] - 1)) == 0
        after = torch.where(null & (columns * size < start), (columns + 1) * size, first)
        exact_starts = self._exact_starts[:requests]
        exact_starts.copy_(after.minimum(start).amax(1))
        return Metadata(common, exact_starts)
