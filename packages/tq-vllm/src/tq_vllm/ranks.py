"""The workers that hold one model between them, under tensor, pipeline and data parallelism."""

from collections.abc import Iterable
from typing import Any

import torch
from vllm.distributed import get_dp_group, get_world_group

from tq_cache.capture.calibration import RankGroup
from tq_cache.capture.recorder import Measurement, join_shards


class Ranks(RankGroup):
    """Data-parallel replicas belong to it only where they run in step, as with expert layers."""

    def __init__(self) -> None:
        self._world = get_world_group()
        self.is_leader = self._world.rank_in_group == 0

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's `value`, in order."""
        values = [value] * self._world.world_size
        if len(values) > 1:
            torch.distributed.all_gather_object(values, value, group=self._world.cpu_group)
        return values

    def union(self, numbers: Iterable[int]) -> set[int]:
        return set().union(*self.gather(set(numbers)))

    def broadcast(self, value: Any) -> Any:
        return self._world.broadcast_object(value)

    def merge(self, own: dict[int, Measurement]) -> dict[int, Measurement]:
        """A KV head that several ranks hold is kept once for each, fitted to its own queries."""
        members = self.gather({} if get_dp_group().rank_in_group else own)
        numbers = sorted({number for member in members for number in member})
        return {n: join_shards([m[n] for m in members if n in m]) for n in numbers}


class RanksWithoutDisk(Ranks):
    """No rank leads, so a profile is neither looked for on disk nor saved there."""

    def __init__(self) -> None:
        super().__init__()
        self.is_leader = False
