"""These managers let vLLM's scheduler allocate pages and exact tokens from one block pool."""

import sys
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.utils.math_utils import cdiv, round_down
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock, resolve_block_hashes
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    SingleTypeKVCacheManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import ManagerConfig

from tq_cache.store.block_pool import recent_blocks

Hit = tuple[tuple[list[KVCacheBlock], ...], int]


class _DefersDecodedHits(SingleTypeKVCacheManager):
    """Makes a request wait one step if it hits a block that a decode completes in this step.

    A decode's tokens reach their pages only at the end of the forward pass. Any chunk of up to
    `decode_tokens` runs as a decode. Longer ones are stored first, and may be hit at once.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._unfinished: set[int] = set()

    def cache_blocks(self, request: Any, num_tokens: int, *args: Any, **kwargs: Any) -> None:
        before = self.num_cached_block.get(request.request_id, 0)
        super().cache_blocks(request, num_tokens, *args, **kwargs)
        after = self.num_cached_block.get(request.request_id, 0)
        if after > before:
            # While a request is being admitted, its count does not yet include its own hit.
            start = max(request.num_computed_tokens, before * self.block_size)
            if num_tokens - start <= self.manager_config.params.decode_tokens:
                blocks = self.req_to_blocks[request.request_id][before:after]
                self._unfinished.update(block.block_id for block in blocks if not block.is_null)

    def defers_hit(self, new_computed_blocks: Sequence[KVCacheBlock]) -> bool:
        if self._unfinished and any(b.block_id in self._unfinished for b in new_computed_blocks):
            return True
        return super().defers_hit(new_computed_blocks)

    def new_step_starts(self) -> None:
        super().new_step_starts()
        self._unfinished.clear()


class PagesManager(_DefersDecodedHits, FullAttentionManager):
    @dataclass(frozen=True, slots=True, kw_only=True)
    class Params(FullAttentionManager.Params):
        decode_tokens: int


class SlidingPagesManager(_DefersDecodedHits, SlidingWindowManager):
    @dataclass(frozen=True, slots=True, kw_only=True)
    class Params(SlidingWindowManager.Params):
        decode_tokens: int


class RecentManager(SingleTypeKVCacheManager):
    """Backs only what the next step will read exactly. Other columns hold the null block.

    vLLM's sliding-window manager would back a whole prefill chunk, and keep copies for the prefix
    cache. This one keeps none, so after a prefix hit the window fills again from nothing.
    """

    uses_slot_mapping = False
    zeroes_new_blocks = False

    @dataclass(frozen=True, slots=True)
    class Params(SingleTypeKVCacheManager.Params):
        reach: int
        lookahead: int
        steps_in_flight: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._reach = self.manager_config.params.reach
        self._backed: defaultdict[str, deque[int]] = defaultdict(deque)

    @classmethod
    def max_admission_blocks(
        cls, config: ManagerConfig, block_size: int, max_in_flight_tokens: int, max_model_len: int
    ) -> int:
        reach, steps = config.params.reach + config.params.lookahead, config.params.steps_in_flight
        return recent_blocks(reach, block_size, steps, max_in_flight_tokens, max_model_len)

    @classmethod
    def prefix_cacheable(cls, config: ManagerConfig) -> bool:
        return False

    @classmethod
    def find_longest_cache_hit(cls, kv_cache_group_ids: list[int], **_: Any) -> Hit:
        return tuple([] for _ in kv_cache_group_ids), 0

    def _new_columns(self, known: int, num_tokens: int, num_tokens_main_model: int) -> range:
        first = max(known, (num_tokens_main_model - self._reach) // self.block_size)
        return range(first, cdiv(num_tokens, self.block_size))

    def get_num_blocks_to_allocate(
        self,
        request_id: str,
        num_tokens: int,
        new_computed_blocks: Sequence[KVCacheBlock],
        total_computed_tokens: int,
        num_local_computed_tokens: int,
        num_tokens_main_model: int,
        apply_admission_cap: bool = False,
        **_: Any,
    ) -> int:
        known = len(self.req_to_blocks.get(request_id, ()))
        known = max(known, cdiv(total_computed_tokens, self.block_size))
        if apply_admission_cap:
            remaining = cdiv(num_tokens, self.block_size) - known
            return max(0, min(remaining, self.max_admission_blocks_per_request))
        return len(self._new_columns(known, num_tokens, num_tokens_main_model))

    def add_local_computed_blocks(
        self, request_id: str, new_computed_blocks: Any, local_tokens: int, external_tokens: int
    ) -> None:
        columns = cdiv(local_tokens + external_tokens, self.block_size)
        self.req_to_blocks[request_id].extend([self.block_pool.null_block] * columns)

    def allocate_external_computed_blocks(self, *_: Any, **__: Any) -> None:
        pass

    def allocate_new_blocks(
        self, request_id: str, num_tokens: int, num_tokens_main_model: int
    ) -> list[KVCacheBlock]:
        blocks = self.req_to_blocks[request_id]
        columns = self._new_columns(len(blocks), num_tokens, num_tokens_main_model)
        added = [self.block_pool.null_block] * (min(columns.start, columns.stop) - len(blocks))
        if columns:
            added += self.block_pool.get_new_blocks(len(columns))
            self._backed[request_id].extend(columns)
        blocks.extend(added)
        return added

    def remove_skipped_blocks(
        self, request_id: str, processed_computed_tokens: int, *_: Any
    ) -> None:
        backed = self._backed.get(request_id)
        while backed and backed[0] < (processed_computed_tokens - self._reach) // self.block_size:
            blocks, column = self.req_to_blocks[request_id], backed.popleft()
            self.block_pool.free_blocks([blocks[column]])
            blocks[column] = self.block_pool.null_block

    def pop_blocks_for_free(self, request_id: str) -> list[KVCacheBlock]:
        self._backed.pop(request_id, None)
        return [block for block in super().pop_blocks_for_free(request_id) if not block.is_null]


class SinkManager(_DefersDecodedHits):
    """Backs a request's first `blocks` blocks, which requests share through the prefix cache."""

    uses_slot_mapping = False
    zeroes_new_blocks = False
    block_table_token_alignment = None

    @dataclass(frozen=True, slots=True)
    class Params(SingleTypeKVCacheManager.Params):
        blocks: int
        decode_tokens: int

    @classmethod
    def max_admission_blocks(cls, config: ManagerConfig, *_: Any, **__: Any) -> int:
        return config.params.blocks

    max_num_blocks_per_req = max_admission_blocks

    @classmethod
    def find_longest_cache_hit(
        cls,
        block_hashes: Any,
        max_length: int,
        kv_cache_group_ids: list[int],
        block_pool: BlockPool,
        block_size: int,
        manager_config: ManagerConfig,
        alignment_tokens: int,
        **_: Any,
    ) -> Hit:
        length = round_down(max_length, alignment_tokens)
        hashes = resolve_block_hashes(block_hashes, block_pool.hash_block_size, block_size)
        found = [
            block_pool.get_cached_block(hashes[column], kv_cache_group_ids)
            for column in range(min(manager_config.params.blocks, length // block_size))
        ]
        if not found or not all(found):
            return tuple([] for _ in kv_cache_group_ids), 0
        return tuple(map(list, zip(*found, strict=True))), length

    def estimate_cached_tokens(self, request_id: str) -> int:
        """vLLM reports the least over all groups as a request's `created_cache_tokens`.

        Once all the sinks are cached they serve a hit of any length, and set no limit.
        """
        cached = super().estimate_cached_tokens(request_id)
        all_sinks = self.manager_config.params.blocks * self.block_size
        return cached if cached < all_sinks else sys.maxsize

    def _capped(self, num_tokens: int) -> int:
        return min(num_tokens, self.manager_config.params.blocks * self.block_size)

    def get_num_blocks_to_allocate(
        self, request_id: str, num_tokens: int, *args: Any, **kwargs: Any
    ) -> int:
        return super().get_num_blocks_to_allocate(
            request_id, self._capped(num_tokens), *args, **kwargs
        )

    def allocate_new_blocks(
        self, request_id: str, num_tokens: int, *args: Any
    ) -> list[KVCacheBlock]:
        return super().allocate_new_blocks(request_id, self._capped(num_tokens), *args)

    def cache_blocks(self, request: Any, num_tokens: int, **kwargs: Any) -> None:
        super().cache_blocks(request, self._capped(num_tokens), **kwargs)
