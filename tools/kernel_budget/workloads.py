"""Models what each launch's blocks do for given lengths: their loop trips and their bytes.

Whatever an earlier launch of the same layer wrote is taken to be in the L2 cache. All else comes
from DRAM, the work list included, since the model's weights pass through the cache between layers.
"""

import itertools
import math
from collections import Counter
from typing import Any, NamedTuple

from triton import cdiv

from kernel_budget.cycles import L1, L2, CodePath
from kernel_budget.estimate import BlockGroup, LaunchWorkload
from tq_kernels import PAGE_TOKENS
from tq_kernels.gpu import work
from tq_kernels.gpu.history import READ_ENTRIES
from tq_kernels.gpu.launch import KernelLaunch
from tq_kernels.gpu.memory import RUN
from tq_kernels.gpu.merge import TASKS
from tq_kernels.layout import num_parts
from tq_kernels.synthetic import Shape

_FLOAT32, _BFLOAT16 = 4, 2


class StepSpec(NamedTuple):
    """Describes a step of `layers` equal layers. Each sequence's last `new` tokens are new."""

    shape: Shape
    lengths: tuple[int, ...]
    new: int = 1
    layers: int = 32

    @property
    def key_dim(self) -> int:
        return sum(segment.width for segment in self.shape.layout.keys)

    @property
    def value_dim(self) -> int:
        return sum(segment.width for segment in self.shape.layout.values)

    @property
    def exact_token_bytes(self) -> int:
        """Returns the size of one uncompressed token of one KV head."""
        dim = self.key_dim if self.shape.layout.latent else self.key_dim + self.value_dim
        return dim * self.shape.dtype.itemsize

    @property
    def rows(self) -> int:
        """Returns the number of query rows of one sequence and KV head."""
        return self.new * self.shape.group

    def coded_tokens(self, length: int) -> int:
        """Returns the number of tokens before the window, or zero if they are all sinks."""
        older = length - self.new - self.shape.window + 1
        return older if older > self.shape.num_sinks else 0


def workload(launch: KernelLaunch, spec: StepSpec) -> LaunchWorkload:
    args = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False)) | launch.options
    return _DESCRIBERS[launch.kernel.__name__](launch.grid, args, spec)


def task_costs(spec: StepSpec, num_tasks: int) -> list[int]:
    """Returns the work list's cumulative costs."""
    per_sequence = num_tasks // len(spec.lengths)
    pages = (cdiv(spec.coded_tokens(length), PAGE_TOKENS) for length in spec.lengths)
    costs = (work.TASK_COST.value + count for count in pages for _ in range(per_sequence))
    return [0, *itertools.accumulate(costs)]


def _plan_work(grid: tuple[int, ...], args: dict[str, Any], spec: StepSpec) -> LaunchWorkload:
    runs = cdiv(args["num_tasks"], work.PLANNED_TASKS.value)
    halvings = math.ceil(math.log2(args["num_seqs"])) if args["max_blocks"] > 1 else 0
    code_path = CodePath({"plan_work.first": runs, "plan_work.remaining": runs * halvings})
    nbytes = args["work"].tasks.nbytes
    return LaunchWorkload([BlockGroup(1, code_path, nbytes)], nbytes)


def _staging(count: int, spec: StepSpec, code_path: CodePath) -> tuple[BlockGroup, int]:
    """Returns the blocks that copy new tokens to the queue and the window, and their bytes."""
    vectors = len(spec.lengths) * spec.shape.num_kv_heads
    kept = min(spec.new, spec.shape.window)
    nbytes = vectors * (2 * spec.new + kept) * spec.exact_token_bytes
    return BlockGroup(count, code_path, nbytes / max(1, count)), nbytes


def _stage_step(grid: tuple[int, ...], args: dict[str, Any], spec: StepSpec) -> LaunchWorkload:
    blocks, nbytes = _staging(grid[0], spec, CodePath({}))
    return LaunchWorkload([blocks], nbytes)


def _prepare(grid: tuple[int, ...], args: dict[str, Any], spec: StepSpec) -> LaunchWorkload:
    tiles, shape, dim = args["TILES"].value, spec.shape, spec.key_dim
    roles = {"attend_exact", "_map_queries", "stage_tokens"}
    sequences = len(spec.lengths) * shape.num_kv_heads

    stored = shape.num_sinks + shape.window - 1
    gathers = stored // tiles.exact_tokens + 1
    # The mean block of a chunk sees half of the chunk.
    seen = stored + (spec.new / 2 if args["row_blocks"] > 1 else spec.new)
    trips = {
        "attend_exact.first_item": gathers,
        "attend_exact.first_position": max(0, seen / tiles.exact_tokens - gathers),
    }
    row_bytes = (dim + spec.value_dim) * shape.dtype.itemsize
    exact = BlockGroup(
        sequences * args["row_blocks"],
        CodePath(trips, roles - {"attend_exact"}),
        seen * spec.exact_token_bytes + min(spec.rows, tiles.exact_rows) * row_bytes,
    )

    columns, rows = tiles.mapped_columns, min(args["num_rows"], tiles.mapped_rows)
    mapping = BlockGroup(
        shape.num_kv_heads * cdiv(args["num_rows"], rows) * cdiv(dim, columns),
        CodePath({"_map_queries.first": cdiv(dim, tiles.mapped_entries)}, roles - {"_map_queries"}),
        (dim + rows) * columns * _FLOAT32 + rows * dim * shape.dtype.itemsize,
    )
    new_bytes = sequences * spec.new * spec.exact_token_bytes
    others = grid[0] - exact.num_blocks - mapping.num_blocks
    staging, staged = _staging(others, spec, CodePath({}, roles - {"stage_tokens"}))
    dram = sequences * stored * spec.exact_token_bytes + args["keys"].synthesis.nbytes
    # The new keys and values come from the layer's projection, as the queries do.
    dram += staged - new_bytes
    return LaunchWorkload([exact, mapping, staging], dram)


def _attend_pages(grid: tuple[int, ...], args: dict[str, Any], spec: StepSpec) -> LaunchWorkload:
    (programs, kv_heads, _), layout = grid, spec.shape.layout
    costs = task_costs(spec, args["num_tasks"])
    share = costs[-1] // programs + 1
    pieces: Counter[int] = Counter()
    pages: Counter[int] = Counter()
    for start, end in itertools.pairwise(costs):
        for program in range(start // share, end // share + 1):
            low, high = max(program * share, start + work.TASK_COST.value), (program + 1) * share
            pieces[program] += 1
            pages[program] += max(0, min(high, end) - low)

    piece_bytes = args["task_rows"] * (spec.key_dim * _FLOAT32 + spec.value_dim * _BFLOAT16)
    # The search has loaded the task, and the page table is prefetched.
    latencies, blocks = {"load_task": L1, "_load_block": L2, "_load_queries": L2}, []
    for (num_pieces, num_pages), count in Counter((pieces[p], pages[p]) for p in pieces).items():
        trips = {
            "program_start.task": (args["num_tasks"] - 1) // work.SEARCHED_TASKS.value,
            "attend_pages.continues": num_pieces,
            "attend_pages.tile": num_pages * PAGE_TOKENS // args["TILES"].value.tokens,
        }
        nbytes = num_pages * layout.page_bytes + num_pieces * piece_bytes
        blocks.append(BlockGroup(count * kv_heads, CodePath(trips, (), latencies), nbytes))
    # Each of a sequence's tasks reads its pages again, and finds them in DRAM.
    tiles = sum(
        cdiv(spec.coded_tokens(length), args["TILES"].value.tokens) for length in spec.lengths
    )
    tasks = args["num_tasks"] // len(spec.lengths)
    dram = kv_heads * tasks * tiles * args["TILES"].value.tokens * layout.token_bytes
    return LaunchWorkload(blocks, dram, {"attend_pages.continues": 1, "attend_pages.tile": 1})


def _merging(
    grid: tuple[int, ...], args: dict[str, Any], spec: StepSpec, columns: int, map_bytes: int
) -> list[BlockGroup]:
    costs = task_costs(spec, args["num_tasks"])
    share, blocks = costs[-1] // args["num_programs"] + 1, []
    for first in range(0, args["num_tasks"], TASKS.value):
        end = min(first + TASKS.value, args["num_tasks"])
        slots = costs[end] // share - costs[first] // share + end - first
        code_path = CodePath(
            {"_merge.first": cdiv(slots, args["SLOTS"])},
            (),
            {"_load_pieces": L2, "_load_exact": L2},
        )
        blocks.append(
            BlockGroup(grid[1] * grid[2], code_path, slots * columns * _BFLOAT16 + map_bytes)
        )
    return blocks


def _combine_pieces(grid: tuple[int, ...], args: dict[str, Any], spec: StepSpec) -> LaunchWorkload:
    return LaunchWorkload(_merging(grid, args, spec, args["COLUMNS"], 0), 0)


def _finish_attention(
    grid: tuple[int, ...], args: dict[str, Any], spec: StepSpec
) -> LaunchWorkload:
    width = spec.value_dim
    rows = min(TASKS.value, args["num_tasks"])
    other_bytes = args["ENTRIES"] * (width * _FLOAT32 + 2 * rows * spec.shape.dtype.itemsize)
    blocks = _merging(grid, args, spec, width, other_bytes)
    return LaunchWorkload(blocks, args["values"].synthesis.nbytes)


def _encode_queue(grid: tuple[int, ...], args: dict[str, Any], spec: StepSpec) -> LaunchWorkload:
    layout, blocks, dram = spec.shape.layout, [], 0.0
    segments = layout.keys if layout.latent else layout.keys + layout.values
    tokens, heads = len(spec.lengths) * spec.new, grid[1] * grid[2] // len(segments)
    for segment in segments:
        width, runs = segment.width, segment.width // RUN.value
        # Rounding reads small tables, and rows of the feedback that have just been loaded.
        code_path = CodePath(
            {"_analyse.first": runs, "encode_queue.first": runs}, (), {"_round_run": L1}
        )
        # Of the feedback, only the upper half is read.
        map_bytes = 2.5 * width * width * _FLOAT32
        vector_bytes = width * spec.shape.dtype.itemsize + segment.code_bytes
        nbytes = map_bytes + min(tokens, args["TOKENS"]) * vector_bytes
        blocks.append(BlockGroup(grid[0] * heads, code_path, nbytes))
        dram += heads * (map_bytes + tokens * vector_bytes)
    return LaunchWorkload(blocks, dram)


def _read_history(grid: tuple[int, ...], args: dict[str, Any], spec: StepSpec) -> LaunchWorkload:
    """Takes keys and values to cost the same, so the code for each of them counts half."""
    segment = spec.shape.layout.keys[0]
    trips = cdiv(segment.width // num_parts(segment.bits), RUN.value)
    out_bytes = PAGE_TOKENS * READ_ENTRIES.value * spec.shape.dtype.itemsize
    nbytes = (
        segment.width * READ_ENTRIES.value * _FLOAT32 + PAGE_TOKENS * segment.code_bytes + out_bytes
    )
    code_path = CodePath({"_decode.first": trips / 2}, (), {"_decode": L2})
    dram = grid[0] * grid[1] * spec.shape.layout.page_bytes + math.prod(grid) * out_bytes
    return LaunchWorkload([BlockGroup(math.prod(grid), code_path, nbytes)], dram)


_DESCRIBERS = {
    "plan_work": _plan_work,
    "stage_step": _stage_step,
    "prepare": _prepare,
    "attend_pages": _attend_pages,
    "combine_pieces": _combine_pieces,
    "finish_attention": _finish_attention,
    "encode_queue": _encode_queue,
    "read_history": _read_history,
}
