"""One compressed layer, and the stages of its work in a step. The backend runs them in order."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch.utils.weak import WeakIdKeyDictionary
from vllm.forward_context import ForwardContext, get_forward_context

import tq_kernels
from tq_cache.score.prefill import SLAB_TOKENS, Prefill
from tq_cache.store.codecs import LayerCodecs
from tq_kernels import ForwardPass, LayerCache
from tq_kernels.paged import QUEUE_BYTES
from tq_vllm.score.metadata import SubBatch
from tq_vllm.store.pools import PoolNames, view_pools

if TYPE_CHECKING:
    # Choosing the backend must not import vLLM's model layers, which load CUDA extensions.
    from tq_vllm.layers import VllmLayer

_PASS_KEY = "turboquant"


@dataclass(eq=False)
class _SharedPass:
    """The compressed layers of one forward pass share this. It lives in vLLM's forward context."""

    kernels: ForwardPass
    layers_left: int


@dataclass(eq=False)
class CompressedLayer:
    """Holds what a layer keeps between steps.

    `codecs` and `pools` are those of the cache it reads.
    """

    layer: "VllmLayer"
    codecs: LayerCodecs
    pools: PoolNames
    num_sinks: int
    prefill: Prefill | None
    clears_null_block: bool
    """Tokens with no block are written to block 0. To another backend those bytes may be NaN."""
    num_layers: int
    """A forward pass runs this many compressed layers on this rank."""
    max_num_seqs: int
    max_num_tokens: int
    _caches: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def cache(self, context: ForwardContext) -> LayerCache:
        """The view lasts as long as the pool, which vLLM replaces after it measures its graphs."""
        layers = context.no_compile_layers
        pool = layers[self.pools.pages].kv_cache
        if (cache := self._caches.get(pool)) is None:
            cache = self._caches[pool] = view_pools(layers, self.pools, self.codecs, self.num_sinks)
        return cache

    def reserve_scratch(self) -> None:
        """Allocates, for a moment, the most that a step can, so that vLLM's profiling counts it."""
        keys, values, _ = self.codecs
        query, key, value = self.layer.blank_token(keys.mean.device)
        tokens, heads = self.max_num_tokens, query.shape[1]
        queries = torch.empty(tokens, heads, keys.dim, dtype=query.dtype, device="meta")
        needed = tq_kernels.scratch_bytes(queries, self.max_num_seqs, keys, values)
        if self.prefill is not None:
            expanded = self.layer.expand(key, value)
            slab = max(tokens, self.layer.scoring.sliding_window or SLAB_TOKENS)
            # A slab is decoded in float32, expanded, and copied again by an engine that pads it.
            slabs = slab * (12 * key.numel() + 3 * sum(x.nbytes for x in expanded))
            merged = 12 * tokens * heads * expanded[0].shape[-1]
            needed = max(needed, slabs + merged)
        # The encoder's queue holds one layer's chunk, or many layers' decodes.
        chunk = tokens * key.shape[1] * self.codecs.token_dim * key.itemsize
        needed += max(chunk, min(QUEUE_BYTES, self.num_layers * chunk))
        if self.layer.shape.is_mla:
            # The joined key, the absorbed queries, and the attention over the latents.
            needed += chunk + 2 * queries.nbytes
        query.new_empty(needed, dtype=torch.uint8)


class LayerStep:
    """One layer's part in one step. Tensors are `[tokens, heads, dim]`, for the whole step."""

    def __init__(self, compressed: CompressedLayer) -> None:
        context, layer = get_forward_context(), compressed.layer
        if _PASS_KEY not in context.additional_kwargs:
            context.additional_kwargs[_PASS_KEY] = _SharedPass(ForwardPass(), compressed.num_layers)
        self._compressed, self._context = compressed, context
        self._shared: _SharedPass = context.additional_kwargs[_PASS_KEY]
        self._cache = compressed.cache(context)
        self._owns_cache = layer.owns_cache
        pages, recent, sinks = (context.attn_metadata[name] for name in compressed.pools)
        self.split = pages.split(recent, sinks, layer.shape if compressed.prefill else None)

    def store_prefills(self, key: torch.Tensor, value: torch.Tensor) -> None:
        """This comes first, since a request may hit a prefix that another prefills in this step."""
        if self._owns_cache and self.split.prefills:
            for part in self.split.prefills:
                rows = part.rows
                self._shared.kernels.store(key[rows], value[rows], self._cache, part.batch)
            self._shared.kernels.encode()

    def attend_to_codes(
        self,
        parts: list[SubBatch],
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        output: torch.Tensor,
    ) -> None:
        """Runs TurboQuant's kernels, which also store the decodes' tokens. MLA must be absorbed."""
        scoring = self._compressed.layer.scoring
        for rows, batch, is_decode in parts:
            self._shared.kernels.attend(
                query[rows],
                key[rows],
                value[rows],
                self._cache,
                batch,
                scoring,
                output[rows],
                store=is_decode and self._owns_cache,
            )

    def attend_with_engine(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, output: torch.Tensor
    ) -> None:
        """Runs the prefills that are cheaper on the prefill engine, if the step has any."""
        if self.split.on_engine is None:
            return
        rows, chunks = self.split.on_engine
        prefill = self._compressed.prefill
        assert prefill is not None
        prefill.attend(query[rows], key[rows], value[rows], self._cache, chunks, output[rows])

    def finish(self) -> None:
        """After the last layer, one launch encodes the decoded tokens of all layers."""
        shared, compressed = self._shared, self._compressed
        shared.layers_left -= 1
        if shared.layers_left == 0:
            del self._context.additional_kwargs[_PASS_KEY]
        # A dummy run has its pages in the null block, so they are written before it is cleared.
        if shared.layers_left == 0 or compressed.clears_null_block:
            shared.kernels.encode()
        if compressed.clears_null_block:
            pool = self._context.no_compile_layers[compressed.pools.pages].kv_cache
            pool.as_strided((pool.stride(0),), (1,), 0).zero_()
