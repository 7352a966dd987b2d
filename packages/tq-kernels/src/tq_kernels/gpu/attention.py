"""Issues the launches of one layer's attention, and allocates the scratch between them.

The kernels run in this order: `prepare`, `attend_pages`, `combine_pieces` if the values are wide,
and `finish_attention`. The head of `work.py` defines rows, tasks and pieces.
"""

from dataclasses import dataclass
from typing import Any

import torch

from tq_kernels.gpu import arguments, launch, tuning
from tq_kernels.gpu.coded import attend_pages
from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.launch import Grid, KernelLaunch, cdiv
from tq_kernels.gpu.memory import MappedQueries, PartialAttention
from tq_kernels.gpu.merge import TASKS, combine_pieces, finish_attention
from tq_kernels.gpu.prepare import prepare
from tq_kernels.gpu.staging import Staging, count_staging_programs
from tq_kernels.gpu.work import WorkList
from tq_kernels.paged import Batch, LayerCache, Scoring


@dataclass(eq=False)
class AttendCall:
    """Holds the arguments of one layer's attention, and launches its kernels."""

    device: torch.device
    gpu: Gpu
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    cache: LayerCache
    batch: Batch
    scoring: Scoring
    out: torch.Tensor

    @property
    def group(self) -> int:
        """Returns the number of query heads that share a KV head."""
        return self.query.shape[1] // self.cache.num_kv_heads

    @property
    def num_rows(self) -> int:
        """Returns the number of rows of one KV head, over all sequences."""
        return len(self.query) * self.group

    @property
    def max_rows(self) -> int:
        """Returns the largest number of rows that one sequence has in one KV head."""
        return self.batch.max_query_len * self.group

    def run(self, work: WorkList, paging: tuning.Paging, staging: Staging | None) -> None:
        """Fills `out`. With `staging`, the first launch also stages the new tokens."""
        num_programs = paging.programs(self.cache.num_kv_heads, self.gpu)
        mapped, exact = self._prepare(staging)
        pieces = self._attend_pages(mapped, work, paging, num_programs)
        del mapped  # `scratch_bytes` relies on this memory being free for the combined pieces.
        if combining := tuning.combining(self.cache):
            pieces = self._combine(pieces, work, num_programs, combining)
            num_programs = 1
        self._finish(pieces, exact, work, num_programs)

    def _prepare(self, staging: Staging | None) -> tuple[MappedQueries, PartialAttention]:
        cache, batch, scoring, num_rows = self.cache, self.batch, self.scoring, self.num_rows
        mapped = MappedQueries(*self._allocate((num_rows,), cache.keys.width, torch.float32))
        exact = PartialAttention(*self._allocate((num_rows,), cache.values.dim, self.query.dtype))

        tiles, tuned = tuning.preparing(cache, self.max_rows, self.gpu)
        row_blocks = cdiv(self.max_rows, tiles.exact_rows)
        column_runs = cdiv(cache.keys.width, tiles.mapped_columns)
        mapping_programs = cdiv(num_rows, tiles.mapped_rows) * column_runs
        num_programs = cache.num_kv_heads * (batch.size * row_blocks + mapping_programs)
        if staging is not None:
            num_programs += count_staging_programs(cache, batch)

        args = (
            mapped,
            exact,
            staging,
            arguments.strided(self.query),
            arguments.codec_tensors(cache.keys),
            arguments.exact_tokens(self.key, self.value, cache, batch, scoring.sliding_window),
            arguments.softmax(scoring),
            num_rows,
            batch.size,
            row_blocks,
            batch.page_table.stride(0),
        )
        options = {
            **arguments.vector_layouts(cache),
            "NUM_KV_HEADS": cache.num_kv_heads,
            "GROUP": self.group,
            "TILES": arguments.constant(tiles),
            "OVERLAP": tuning.overlaps_launches(self.gpu),
            **tuned,
        }
        launch.run([KernelLaunch(prepare, (num_programs, 1, 1), args, options)], self.device)
        return mapped, exact

    def _attend_pages(
        self, mapped: MappedQueries, work: WorkList, paging: tuning.Paging, num_programs: int
    ) -> PartialAttention:
        cache, page_table, num_tasks = self.cache, self.batch.page_table, len(work.tasks)
        task_rows = min(paging.rows, self.max_rows)
        shape = task_rows, num_programs + num_tasks
        pieces = PartialAttention(*self._allocate(shape, cache.values.width, torch.bfloat16))
        args = (
            mapped,
            pieces,
            arguments.pages(cache),
            work,
            arguments.sequences(cache, self.batch, self.scoring.sliding_window),
            arguments.softmax(self.scoring),
            page_table,
            page_table.stride(0),
            num_tasks,
            self.num_rows,
            task_rows,
        )
        options = {
            **arguments.vector_layouts(cache),
            "GROUP": self.group,
            "TILES": arguments.constant(paging.tiles()),
            "PTX": self.gpu.use_ptx,
            **paging.options(),
        }
        self._run_dependent(attend_pages, (num_programs, cache.num_kv_heads, 1), args, options)
        return pieces

    def _combine(
        self, pieces: PartialAttention, work: WorkList, num_programs: int, tuned: dict[str, int]
    ) -> PartialAttention:
        num_kv_heads, task_rows, _, width = pieces.vectors.shape
        num_tasks = len(work.tasks)
        shape = task_rows, 1 + num_tasks
        combined = PartialAttention(*self._allocate(shape, width, torch.bfloat16))
        grid = cdiv(num_tasks, TASKS.value), num_kv_heads * task_rows, cdiv(width, tuned["COLUMNS"])
        args = combined, pieces, work, num_tasks, num_programs
        self._run_dependent(combine_pieces, grid, args, {"WIDTH": width, **tuned})
        return combined

    def _finish(
        self, pieces: PartialAttention, exact: PartialAttention, work: WorkList, num_programs: int
    ) -> None:
        num_kv_heads, task_rows, _ = pieces.lse.shape
        num_tasks, values, tuned = len(work.tasks), self.cache.values, tuning.finishing(self.cache)
        entry_runs = cdiv(values.dim, tuned["ENTRIES"])
        grid = cdiv(num_tasks, TASKS.value), num_kv_heads * task_rows, entry_runs
        args = (
            arguments.strided(self.out),
            pieces,
            exact,
            arguments.codec_tensors(values),
            work,
            arguments.softmax(self.scoring),
            num_tasks,
            self.num_rows,
            task_rows,
            num_programs,
        )
        value_layout = arguments.vector_layouts(self.cache)["VALUES"]
        options = {"VALUES": value_layout, "GROUP": self.group, **tuned}
        self._run_dependent(finish_attention, grid, args, options)

    def _allocate(
        self, shape: tuple[int, ...], dim: int, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Allocates vectors `[num_kv_heads, *shape, dim]`, and one float32 number for each."""
        shape = (self.cache.num_kv_heads, *shape)
        vectors = self.query.new_empty((*shape, dim), dtype=dtype)
        return vectors, self.query.new_empty(shape, dtype=torch.float32)

    def _run_dependent(
        self, kernel: Any, grid: Grid, args: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        """Runs a kernel that may start early, because it waits for the previous one itself."""
        overlaps = tuning.overlaps_launches(self.gpu)
        options = options | {"OVERLAP": overlaps, "launch_pdl": overlaps}
        launch.run([KernelLaunch(kernel, grid, args, options)], self.device)
