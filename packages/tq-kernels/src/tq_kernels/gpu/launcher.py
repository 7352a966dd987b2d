"""The launches of one forward pass on one GPU. None of them depends on a history's length."""

from typing import Any, NamedTuple

import torch

from tq_kernels.gpu import arguments, launch, tuning
from tq_kernels.gpu.coded import attend_pages
from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.history import READ_ENTRIES, read_history
from tq_kernels.gpu.launch import Launch, cdiv
from tq_kernels.gpu.memory import MappedQueries, Results
from tq_kernels.gpu.merge import TASKS, combine_pieces, finish_attention
from tq_kernels.gpu.prepare import prepare
from tq_kernels.gpu.queue import EncoderQueue
from tq_kernels.gpu.staging import STAGED_VECTORS, Staging, stage_step
from tq_kernels.gpu.work import TASK_COST, TASK_FIELDS, WorkList, count_tasks, plan_work
from tq_kernels.layout import PAGE_TOKENS
from tq_kernels.paged import Batch, LayerCache, Scoring

MAX_COST = 2**30
"""The most that a work list's total may be. It leaves room in 32 bits for rounding up."""


class _Call(NamedTuple):
    """The arguments of one layer's attention."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    cache: LayerCache
    batch: Batch
    scoring: Scoring
    out: torch.Tensor

    @property
    def group(self) -> int:
        return self.query.shape[1] // self.cache.num_kv_heads

    @property
    def num_rows(self) -> int:
        """The rows of one KV head."""
        return len(self.query) * self.group

    @property
    def most_rows(self) -> int:
        """The most rows that one sequence has in one KV head."""
        return self.batch.max_query_len * self.group

    def results(self, *shape: int, dim: int, dtype: torch.dtype) -> Results:
        shape = (self.cache.num_kv_heads, *shape)
        vectors = self.query.new_empty((*shape, dim), dtype=dtype)
        return Results(vectors, self.query.new_empty(shape, dtype=torch.float32))


class Launcher:
    """Layers with the same batch share a work list, and all share the encoder's queue.

    `paging` replaces the usual configuration of `attend_pages`, for sweeps.
    """

    def __init__(self, device: torch.device, gpu: Gpu, paging: tuning.Paging | None = None) -> None:
        self._device, self._gpu, self._paging = device, gpu, paging
        self._work_lists: dict[object, WorkList] = {}
        self._queue = EncoderQueue(gpu)
        self._overlaps = tuning.overlaps_launches(gpu)

    def store(
        self, key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch
    ) -> None:
        staging = self._enqueue(cache, batch, len(key))
        tokens = arguments.exact_tokens(key, value, cache, batch, None)
        self._run(
            stage_step,
            (_staging_programs(cache, batch), 1, 1),
            (staging, tokens, batch.size, batch.page_table.stride(0)),
            {**arguments.sides(cache), "KV_HEADS": cache.num_kv_heads, "maxnreg": 255},
        )

    def attend(self, *call: Any) -> None:
        self._attend(_Call(*call), None)

    def step(self, *call: Any) -> None:
        named = _Call(*call)
        self._attend(named, self._enqueue(named.cache, named.batch, len(named.key)))

    def encode(self) -> None:
        if launches := self._queue.drain():
            launch.run(launches, self._device)

    def read(
        self, cache: LayerCache, batch: Batch, sequence: int, low: int, out: torch.Tensor
    ) -> None:
        high = low + len(out)
        codecs = [cache.keys] if cache.latent else [cache.keys, cache.values]
        runs = sum(cdiv(codec.dim, READ_ENTRIES.value) for codec in codecs)
        self._run(
            read_history,
            (cdiv(high, PAGE_TOKENS) - low // PAGE_TOKENS, cache.num_kv_heads, runs),
            (
                *(arguments.rows(out), arguments.maps(cache.keys), arguments.maps(cache.values)),
                arguments.pages(cache),
                arguments.exact_pool(cache.recent, batch.recent_table),
                arguments.exact_pool(cache.sinks, batch.sink_table),
                arguments.sequences(cache, batch, None),
                *(batch.page_table, batch.page_table.stride(0), sequence, low, high),
            ),
            {**arguments.sides(cache), "PTX": self._gpu.use_ptx, "maxnreg": 255},
        )

    def _run(self, *fields: Any) -> None:
        launch.run([Launch(*fields)], self._device)

    def _follow(self, kernel: Any, grid: Any, given: Any, options: dict[str, Any]) -> None:
        """Run a kernel that follows another of the same layer, and itself waits for its results."""
        overlap = {"OVERLAP": self._overlaps, "launch_pdl": self._overlaps}
        self._run(kernel, grid, given, options | overlap)

    def _enqueue(self, cache: LayerCache, batch: Batch, tokens: int) -> Staging:
        if not self._queue.has_room(cache, tokens):
            self.encode()
        return self._queue.add(cache, batch, tokens)

    def _attend(self, call: _Call, staging: Staging | None) -> None:
        paging = self._paging or tuning.paging(call.cache, call.most_rows, call.scoring, self._gpu)
        programs = paging.programs(call.cache.num_kv_heads, self._gpu)
        work = self._work_list(call, paging.rows)
        mapped, exact = self._prepare(call, staging)
        pieces = self._attend_pages(call, mapped, work, paging, programs)
        del mapped
        if combining := tuning.combining(call.cache):
            pieces, programs = self._combine(call, pieces, work, programs, combining), 1
        self._finish(call, pieces, exact, work, programs)

    def _work_list(self, call: _Call, block_rows: int) -> WorkList:
        batch, window = call.batch, call.scoring.sliding_window
        name = batch, call.num_rows, call.group, block_rows, call.cache.num_sinks, window
        if name not in self._work_lists:
            most_blocks = cdiv(call.most_rows, block_rows)
            num_tasks = count_tasks(batch.size, call.num_rows, most_blocks, block_rows)
            most_cost = num_tasks * (TASK_COST.value + batch.page_table.shape[1])
            work = self._work_lists[name] = WorkList(
                batch.seq_lens.new_empty(num_tasks, TASK_FIELDS.value),
                unit_shift=arguments.constant((most_cost // MAX_COST).bit_length()),
            )
            sequences = arguments.sequences(call.cache, batch, window)
            self._run(
                plan_work,
                (1, 1, 1),
                (work, sequences, num_tasks, batch.size, most_blocks),
                {"GROUP": call.group, "ROWS": block_rows, "maxnreg": 255},
            )
        return self._work_lists[name]

    def _prepare(self, call: _Call, staging: Staging | None) -> tuple[MappedQueries, Results]:
        query, key, value, cache, batch, scoring, _ = call
        mapped = MappedQueries(
            *call.results(call.num_rows, dim=cache.keys.width, dtype=torch.float32)
        )
        exact = call.results(call.num_rows, dim=cache.values.dim, dtype=query.dtype)
        tiles, options = tuning.preparing(cache, call.most_rows, self._gpu)
        row_blocks = cdiv(call.most_rows, tiles.exact_rows)
        mapping = cdiv(call.num_rows, tiles.mapped_rows) * cdiv(
            cache.keys.width, tiles.mapped_columns
        )
        programs = cache.num_kv_heads * (batch.size * row_blocks + mapping)
        if staging is not None:
            programs += _staging_programs(cache, batch)
        self._run(
            prepare,
            (programs, 1, 1),
            (
                *(mapped, exact, staging, arguments.rows(query), arguments.maps(cache.keys)),
                arguments.exact_tokens(key, value, cache, batch, scoring.sliding_window),
                arguments.softmax(scoring),
                *(call.num_rows, batch.size, row_blocks, batch.page_table.stride(0)),
            ),
            arguments.sides(cache)
            | {
                "KV_HEADS": cache.num_kv_heads,
                "GROUP": call.group,
                "TILES": arguments.constant(tiles),
                "OVERLAP": self._overlaps,
                **options,
            },
        )
        return mapped, exact

    def _attend_pages(
        self,
        call: _Call,
        mapped: MappedQueries,
        work: WorkList,
        paging: tuning.Paging,
        programs: int,
    ) -> Results:
        cache, table, num_tasks = call.cache, call.batch.page_table, len(work.tasks)
        task_rows = min(paging.rows, call.most_rows)
        slots = programs + num_tasks
        pieces = call.results(task_rows, slots, dim=cache.values.width, dtype=torch.bfloat16)
        self._follow(
            attend_pages,
            (programs, cache.num_kv_heads, 1),
            (
                *(mapped, pieces, arguments.pages(cache), work),
                arguments.sequences(cache, call.batch, call.scoring.sliding_window),
                arguments.softmax(call.scoring),
                *(table, table.stride(0), num_tasks, call.num_rows, task_rows),
            ),
            arguments.sides(cache)
            | {"GROUP": call.group, "PTX": self._gpu.use_ptx, **paging.options()},
        )
        return pieces

    def _combine(
        self, call: _Call, pieces: Results, work: WorkList, programs: int, options: dict[str, int]
    ) -> Results:
        (kv_heads, task_rows, _, width), num_tasks = pieces.vectors.shape, len(work.tasks)
        combined = call.results(task_rows, 1 + num_tasks, dim=width, dtype=torch.bfloat16)
        self._follow(
            combine_pieces,
            (cdiv(num_tasks, TASKS.value), kv_heads * task_rows, cdiv(width, options["COLUMNS"])),
            (combined, pieces, work, num_tasks, programs),
            {"WIDTH": width, **options},
        )
        return combined

    def _finish(
        self, call: _Call, pieces: Results, exact: Results, work: WorkList, programs: int
    ) -> None:
        (kv_heads, task_rows, _), num_tasks = pieces.lse.shape, len(work.tasks)
        values, options = call.cache.values, tuning.finishing(call.cache)
        self._follow(
            finish_attention,
            (
                cdiv(num_tasks, TASKS.value),
                kv_heads * task_rows,
                cdiv(values.dim, options["ENTRIES"]),
            ),
            (
                *(arguments.rows(call.out), pieces, exact, arguments.maps(values), work),
                *(arguments.softmax(call.scoring), num_tasks, call.num_rows, task_rows, programs),
            ),
            {"VALUES": arguments.sides(call.cache)["VALUES"], "GROUP": call.group, **options},
        )


def _staging_programs(cache: LayerCache, batch: Batch) -> int:
    return batch.size * cdiv(batch.max_query_len * cache.num_kv_heads, STAGED_VECTORS.value)
