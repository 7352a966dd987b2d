"""What each launch's blocks do for given lengths: their loops' trips, and the bytes that they move.

Whatever an earlier launch of the same layer wrote is taken to be in the L2 cache. All else comes
from DRAM, the work list included, since the model's weights pass through the cache between layers.
"""

import itertools
import math
from collections import Counter
from typing import Any, NamedTuple

from triton import cdiv

from kernel_budget.cycles import L1, L2, Route
from kernel_budget.estimate import Blocks, Workload
from tq_kernels import PAGE_TOKENS
from tq_kernels.gpu import work
from tq_kernels.gpu.history import READ_ENTRIES
from tq_kernels.gpu.launch import Launch
from tq_kernels.gpu.memory import RUN
from tq_kernels.gpu.merge import TASKS
from tq_kernels.layout import num_parts
from tq_kernels.synthetic import Shape

_FLOAT32, _BFLOAT16 = 4, 2


class Traffic(NamedTuple):
    """A step of `layers` equal layers, in which the last `new` of each length are new."""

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
        """Of one KV head."""
        dim = self.key_dim + (0 if self.shape.layout.latent else self.value_dim)
        return dim * self.shape.dtype.itemsize

    @property
    def rows(self) -> int:
        """Of one sequence and KV head."""
        return self.new * self.shape.group

    def coded_tokens(self, length: int) -> int:
        """Those before the window, or none if they are all sinks."""
        older = length - self.new - self.shape.window + 1
        return older if older > self.shape.num_sinks else 0


def workload(launch: Launch, traffic: Traffic) -> Workload:
    named = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False)) | launch.options
    return _DESCRIBERS[launch.kernel.__name__](launch.grid, named, traffic)


def task_costs(traffic: Traffic, num_tasks: int) -> list[int]:
    """The work list's cumulative costs."""
    per_sequence = num_tasks // len(traffic.lengths)
    pages = (cdiv(traffic.coded_tokens(length), PAGE_TOKENS) for length in traffic.lengths)
    costs = (work.TASK_COST.value + count for count in pages for _ in range(per_sequence))
    return [0, *itertools.accumulate(costs)]


def _plan_work(grid: tuple[int, ...], named: dict[str, Any], traffic: Traffic) -> Workload:
    runs = cdiv(named["num_tasks"], work.PLANNED_TASKS.value)
    halvings = math.ceil(math.log2(named["num_seqs"])) if named["most_blocks"] > 1 else 0
    route = Route({"plan_work.first": runs, "plan_work.remaining": runs * halvings})
    nbytes = named["work"].tasks.nbytes
    return Workload([Blocks(1, route, nbytes)], nbytes)


def _staging(count: int, traffic: Traffic, route: Route) -> tuple[Blocks, int]:
    """The blocks, and the bytes of the new tokens. They are written to the queue and the window."""
    vectors = len(traffic.lengths) * traffic.shape.num_kv_heads
    kept = min(traffic.new, traffic.shape.window)
    nbytes = vectors * (2 * traffic.new + kept) * traffic.exact_token_bytes
    return Blocks(count, route, nbytes / max(1, count)), nbytes


def _stage_step(grid: tuple[int, ...], named: dict[str, Any], traffic: Traffic) -> Workload:
    blocks, nbytes = _staging(grid[0], traffic, Route({}))
    return Workload([blocks], nbytes)


def _prepare(grid: tuple[int, ...], named: dict[str, Any], traffic: Traffic) -> Workload:
    tiles, shape, dim = named["TILES"].value, traffic.shape, traffic.key_dim
    roles = {"attend_exact", "_map_queries", "stage_tokens"}
    sequences = len(traffic.lengths) * shape.num_kv_heads

    stored = shape.num_sinks + shape.window - 1
    gathers = stored // tiles.exact_tokens + 1
    # The mean block of a chunk sees half of the chunk.
    seen = stored + (traffic.new / 2 if named["row_blocks"] > 1 else traffic.new)
    trips = {
        "attend_exact.first_item": gathers,
        "attend_exact.first_position": max(0, seen / tiles.exact_tokens - gathers),
    }
    row_bytes = (dim + traffic.value_dim) * shape.dtype.itemsize
    exact = Blocks(
        sequences * named["row_blocks"],
        Route(trips, roles - {"attend_exact"}),
        seen * traffic.exact_token_bytes + min(traffic.rows, tiles.exact_rows) * row_bytes,
    )

    columns, rows = tiles.mapped_columns, min(named["num_rows"], tiles.mapped_rows)
    mapping = Blocks(
        shape.num_kv_heads * cdiv(named["num_rows"], rows) * cdiv(dim, columns),
        Route({"_map_queries.first": cdiv(dim, tiles.mapped_entries)}, roles - {"_map_queries"}),
        (dim + rows) * columns * _FLOAT32 + rows * dim * shape.dtype.itemsize,
    )
    new_bytes = sequences * traffic.new * traffic.exact_token_bytes
    others = grid[0] - exact.number - mapping.number
    staging, staged = _staging(others, traffic, Route({}, roles - {"stage_tokens"}))
    dram = sequences * stored * traffic.exact_token_bytes + named["keys"].synthesis.nbytes
    # The new keys and values come from the layer's projection, as the queries do.
    dram += staged - new_bytes
    return Workload([exact, mapping, staging], dram)


def _attend_pages(grid: tuple[int, ...], named: dict[str, Any], traffic: Traffic) -> Workload:
    (programs, kv_heads, _), layout = grid, traffic.shape.layout
    costs = task_costs(traffic, named["num_tasks"])
    share = costs[-1] // programs + 1
    pieces: Counter[int] = Counter()
    pages: Counter[int] = Counter()
    for start, end in itertools.pairwise(costs):
        for program in range(start // share, end // share + 1):
            low, high = max(program * share, start + work.TASK_COST.value), (program + 1) * share
            pieces[program] += 1
            pages[program] += max(0, min(high, end) - low)

    piece_bytes = named["task_rows"] * (traffic.key_dim * _FLOAT32 + traffic.value_dim * _BFLOAT16)
    # The search has loaded the task, and the page table is prefetched.
    latencies, blocks = {"load_task": L1, "_load_block": L2, "_load_queries": L2}, []
    for (num_pieces, num_pages), count in Counter((pieces[p], pages[p]) for p in pieces).items():
        trips = {
            "program_start.task": (named["num_tasks"] - 1) // work.SEARCHED_TASKS.value,
            "attend_pages.continues": num_pieces,
            "attend_pages.tile": num_pages * PAGE_TOKENS // named["TILE"],
        }
        nbytes = num_pages * layout.page_bytes + num_pieces * piece_bytes
        blocks.append(Blocks(count * kv_heads, Route(trips, (), latencies), nbytes))
    # Each of a sequence's tasks reads its pages again, and finds them in DRAM.
    tiles = sum(cdiv(traffic.coded_tokens(length), named["TILE"]) for length in traffic.lengths)
    tasks = named["num_tasks"] // len(traffic.lengths)
    dram = kv_heads * tasks * tiles * named["TILE"] * layout.token_bytes
    return Workload(blocks, dram, {"attend_pages.continues": 1, "attend_pages.tile": 1})


def _merging(
    grid: tuple[int, ...], named: dict[str, Any], traffic: Traffic, columns: int, map_bytes: int
) -> list[Blocks]:
    costs = task_costs(traffic, named["num_tasks"])
    share, blocks = costs[-1] // named["programs"] + 1, []
    for first in range(0, named["num_tasks"], TASKS.value):
        end = min(first + TASKS.value, named["num_tasks"])
        slots = costs[end] // share - costs[first] // share + end - first
        route = Route(
            {"_merge.first": cdiv(slots, named["SLOTS"])},
            (),
            {"_load_pieces": L2, "_load_exact": L2},
        )
        blocks.append(Blocks(grid[1] * grid[2], route, slots * columns * _BFLOAT16 + map_bytes))
    return blocks


def _combine_pieces(grid: tuple[int, ...], named: dict[str, Any], traffic: Traffic) -> Workload:
    return Workload(_merging(grid, named, traffic, named["COLUMNS"], 0), 0)


def _finish_attention(grid: tuple[int, ...], named: dict[str, Any], traffic: Traffic) -> Workload:
    width = traffic.value_dim
    rows = min(TASKS.value, named["num_tasks"])
    other_bytes = named["ENTRIES"] * (width * _FLOAT32 + 2 * rows * traffic.shape.dtype.itemsize)
    blocks = _merging(grid, named, traffic, width, other_bytes)
    return Workload(blocks, named["values"].synthesis.nbytes)


def _encode_queue(grid: tuple[int, ...], named: dict[str, Any], traffic: Traffic) -> Workload:
    layout, blocks, dram = traffic.shape.layout, [], 0.0
    segments = layout.keys if layout.latent else layout.keys + layout.values
    tokens, heads = len(traffic.lengths) * traffic.new, grid[1] * grid[2] // len(segments)
    for segment in segments:
        width, runs = segment.width, segment.width // RUN.value
        # Rounding reads small tables, and rows of the feedback that have just been loaded.
        route = Route({"_analyse.first": runs, "encode_queue.first": runs}, (), {"_round_run": L1})
        # Of the feedback, only the upper half is read.
        map_bytes = 2.5 * width * width * _FLOAT32
        vector_bytes = width * traffic.shape.dtype.itemsize + segment.code_bytes
        nbytes = map_bytes + min(tokens, named["TOKENS"]) * vector_bytes
        blocks.append(Blocks(grid[0] * heads, route, nbytes))
        dram += heads * (map_bytes + tokens * vector_bytes)
    return Workload(blocks, dram)


def _read_history(grid: tuple[int, ...], named: dict[str, Any], traffic: Traffic) -> Workload:
    """Keys and values are taken to cost the same, so that the two sides' code counts half."""
    segment = traffic.shape.layout.keys[0]
    trips = cdiv(segment.width // num_parts(segment.bits), RUN.value)
    out_bytes = PAGE_TOKENS * READ_ENTRIES.value * traffic.shape.dtype.itemsize
    nbytes = (
        segment.width * READ_ENTRIES.value * _FLOAT32 + PAGE_TOKENS * segment.code_bytes + out_bytes
    )
    route = Route({"_decode.first": trips / 2}, (), {"_decode": L2})
    dram = grid[0] * grid[1] * traffic.shape.layout.page_bytes + math.prod(grid) * out_bytes
    return Workload([Blocks(math.prod(grid), route, nbytes)], dram)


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
