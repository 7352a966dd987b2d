"""One compressed layer's work in a step."""

from dataclasses import dataclass, field

import torch
from torch.utils.weak import WeakIdKeyDictionary
from vllm.forward_context import get_forward_context

import tq_kernels
from tq_cache.codecs import LayerCodecs
from tq_cache.pool import sink_blocks
from tq_cache.prefill import SLAB_TOKENS, Prefill
from tq_kernels import LayerCache
from tq_vllm.layers import Layer
from tq_vllm.memory import Names
from tq_vllm.metadata import PageGrid, Part


@dataclass(eq=False)
class Compressor:
    """`codecs` and `names` are those of the layer whose cache it reads."""

    layer: Layer
    codecs: LayerCodecs
    names: Names
    num_sinks: int
    prefill: Prefill | None
    clears_null_block: bool
    """Tokens with no block are written to block 0. To another backend those bytes may be NaN."""
    _caches: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, output: torch.Tensor
    ) -> None:
        if (parts := self.parts()) is None:
            self.layer.absorbed(self._claim_scratch, query, key, value, output)
            output.zero_()
        else:
            self.attend(query, key, value, output, parts, parts)

    def parts(self) -> list[Part] | None:
        """None while vLLM measures peak memory, before there is a cache."""
        if (metadata := get_forward_context().attn_metadata) is None:
            return None
        pages, recent, sinks = (metadata[name] for name in self.names)
        return pages.parts(recent, sinks)

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        output: torch.Tensor,
        stored: list[Part],
        wanted: list[Part],
    ) -> None:
        """Store a step's parts, and attend to the leading ones that are `wanted`."""
        cache, scoring, stores = self._cache(), self.layer.scoring, self.layer.source is None
        direct = [part for part in wanted if not (self.prefill and part.chunks)]
        # A request may hit a prefix that another computes in this step, so all stores come first.
        for rows, batch, *_ in stored[bool(direct) :] if stores else ():
            tq_kernels.store(key[rows], value[rows], cache, batch)

        def on_codes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor) -> None:
            for i, (rows, batch, *_) in enumerate(direct):
                kernel = tq_kernels.step if stores and i == 0 else tq_kernels.attend
                kernel(q[rows], k[rows], v[rows], cache, batch, scoring, out[rows])

        if direct:
            end = direct[-1].rows.stop
            self.layer.absorbed(on_codes, query[:end], key, value, output[:end])
        for rows, _, _, chunks in wanted[len(direct) :]:
            assert self.prefill is not None
            assert chunks is not None
            self.prefill.attend(query[rows], key[rows], value[rows], cache, chunks, output[rows])
        if self.clears_null_block:
            pool = get_forward_context().no_compile_layers[self.names.pages].kv_cache
            pool.as_strided((pool.stride(0),), (1,), 0).zero_()

    def _cache(self) -> LayerCache:
        """Kept while vLLM keeps the pool, which it replaces after measuring its CUDA graphs."""
        layers = get_forward_context().no_compile_layers
        pool = layers[self.names.pages].kv_cache
        if (cache := self._caches.get(pool)) is None:
            pages, recent, sinks = (layers[name].kv_cache.detach() for name in self.names)
            _, slots = sink_blocks(self.num_sinks, sinks.shape[2])
            sinks = sinks.flatten(2)[..., : slots * self.codecs.token_dim].unflatten(2, (slots, -1))
            pages = PageGrid.of(pages).view(pages, heads=recent.shape[1])
            cache = self._caches[pool] = self.codecs.over(pages, recent, sinks, self.num_sinks)
        return cache

    def _claim_scratch(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, output: torch.Tensor
    ) -> None:
        """Allocate, for a moment, the most that a step of this many tokens would."""
        needed = tq_kernels.scratch_bytes(query.shape[:2].numel(), *self.codecs[:2])
        if self.prefill is not None:
            keys, values = self.layer.expand(key[:1], value[:1])
            slab = max(len(query), (self.layer.scoring.sliding_window or SLAB_TOKENS))
            # Decoded in float32, expanded, and copied once more by an engine that pads or joins.
            slabs = slab * (12 * key[0].numel() + 3 * (keys.nbytes + values.nbytes))
            merged = 12 * query.shape[:2].numel() * keys.shape[-1]
            needed = max(needed, slabs + merged)
        query.new_empty(needed, dtype=torch.uint8)
