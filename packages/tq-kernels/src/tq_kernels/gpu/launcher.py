"""Issues the launches of one forward pass on one GPU. None depends on a history's length."""

import torch

from tq_kernels.gpu import arguments, launch, tuning
from tq_kernels.gpu.attention import AttendCall
from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.history import READ_ENTRIES, read_history
from tq_kernels.gpu.launch import KernelLaunch, cdiv
from tq_kernels.gpu.queue import EncoderQueue
from tq_kernels.gpu.staging import Staging, count_staging_programs, stage_step
from tq_kernels.gpu.work import TASK_COST, TASK_FIELDS, WorkList, count_tasks, plan_work
from tq_kernels.layout import PAGE_TOKENS
from tq_kernels.paged import Batch, LayerCache, Scoring

MAX_COST = 2**30
"""A work list's total cost may be at most this, which leaves room in 32 bits to round up."""


class Launcher:
    """Launches the kernels for the layers of one forward pass.

    Layers with the same batch share a work list, and all layers share the encoder's queue.
    `paging` overrides the configuration of `attend_pages`, for the sweep in `tq bench kernels`.
    """

    def __init__(self, device: torch.device, gpu: Gpu, paging: tuning.Paging | None = None) -> None:
        self._device, self._gpu, self._paging = device, gpu, paging
        self._work_lists: dict[object, WorkList] = {}
        self._queue = EncoderQueue(gpu)

    def store(
        self, key: torch.Tensor, value: torch.Tensor, cache: LayerCache, batch: Batch
    ) -> None:
        """Copies the exact tokens at once, and queues the new tokens for `encode`."""
        staging = self._enqueue(cache, batch, len(key))
        tokens = arguments.exact_tokens(key, value, cache, batch, window=None)
        grid = count_staging_programs(cache, batch), 1, 1
        args = staging, tokens, batch.size, batch.page_table.stride(0)
        options = {
            **arguments.vector_layouts(cache),
            "NUM_KV_HEADS": cache.num_kv_heads,
            "maxnreg": 255,
        }
        launch.run([KernelLaunch(stage_step, grid, args, options)], self._device)

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cache: LayerCache,
        batch: Batch,
        scoring: Scoring,
        out: torch.Tensor,
    ) -> None:
        call = AttendCall(self._device, self._gpu, query, key, value, cache, batch, scoring, out)
        self._attend(call, staging=None)

    def step(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cache: LayerCache,
        batch: Batch,
        scoring: Scoring,
        out: torch.Tensor,
    ) -> None:
        """Does the work of `store` within the launches of `attend`."""
        call = AttendCall(self._device, self._gpu, query, key, value, cache, batch, scoring, out)
        self._attend(call, self._enqueue(cache, batch, len(key)))

    def encode(self) -> None:
        """Writes the pages of all queued tokens, in one launch."""
        if launches := self._queue.drain():
            launch.run(launches, self._device)

    def read(
        self, cache: LayerCache, batch: Batch, sequence: int, low: int, out: torch.Tensor
    ) -> None:
        high = low + len(out)
        codecs = [cache.keys] if cache.latent else [cache.keys, cache.values]
        entry_runs = sum(cdiv(codec.dim, READ_ENTRIES.value) for codec in codecs)
        grid = cdiv(high, PAGE_TOKENS) - low // PAGE_TOKENS, cache.num_kv_heads, entry_runs
        args = (
            arguments.strided(out),
            arguments.codec_tensors(cache.keys),
            arguments.codec_tensors(cache.values),
            arguments.pages(cache),
            arguments.exact_pool(cache.recent, batch.recent_table),
            arguments.exact_pool(cache.sinks, batch.sink_table),
            arguments.sequences(cache, batch, window=None),
            batch.page_table,
            batch.page_table.stride(0),
            sequence,
            low,
            high,
        )
        options = {**arguments.vector_layouts(cache), "PTX": self._gpu.use_ptx, "maxnreg": 255}
        launch.run([KernelLaunch(read_history, grid, args, options)], self._device)

    def _enqueue(self, cache: LayerCache, batch: Batch, num_tokens: int) -> Staging:
        if not self._queue.has_room(cache, num_tokens):
            self.encode()
        return self._queue.add(cache, batch, num_tokens)

    def _attend(self, call: AttendCall, staging: Staging | None) -> None:
        paging = self._paging or tuning.paging(call.cache, call.max_rows, call.scoring, self._gpu)
        call.run(self._work_list(call, paging.rows), paging, staging)

    def _work_list(self, call: AttendCall, block_rows: int) -> WorkList:
        """Returns the work list for `call`, and plans it unless an earlier layer has."""
        batch, window = call.batch, call.scoring.sliding_window
        key = batch, call.num_rows, call.group, block_rows, call.cache.num_sinks, window
        if key not in self._work_lists:
            max_blocks = cdiv(call.max_rows, block_rows)
            num_tasks = count_tasks(batch.size, call.num_rows, max_blocks, block_rows)
            max_cost = num_tasks * (TASK_COST.value + batch.page_table.shape[1])
            work = self._work_lists[key] = WorkList(
                batch.seq_lens.new_empty(num_tasks, TASK_FIELDS.value),
                unit_shift=arguments.constant((max_cost // MAX_COST).bit_length()),
            )
            sequences = arguments.sequences(call.cache, batch, window)
            args = work, sequences, num_tasks, batch.size, max_blocks
            options = {"GROUP": call.group, "ROWS": block_rows, "maxnreg": 255}
            launch.run([KernelLaunch(plan_work, (1, 1, 1), args, options)], self._device)
        return self._work_lists[key]
