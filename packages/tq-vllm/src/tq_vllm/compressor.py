"""One compressed layer's work in a step."""

from dataclasses import dataclass, field

import torch
from torch.utils.weak import WeakIdKeyDictionary
from vllm.forward_context import get_forward_context

import tq_kernels
from tq_cache.codecs import LayerCodecs
from tq_cache.pool import sink_blocks
from tq_cache.prefill import SLAB_TOKENS, Prefill
from tq_kernels import ForwardPass, LayerCache
from tq_kernels.paged import QUEUE_BYTES
from tq_vllm.layers import Layer
from tq_vllm.memory import Names
from tq_vllm.metadata import PageGrid, Part

_PASS_KEY = "turboquant"


@dataclass(eq=False)
class _Pass:
    """What the compressed layers of one forward pass share. It lives in vLLM's forward context."""

    kernels: ForwardPass
    layers_left: int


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
    num_layers: int
    """How many compressed layers a forward pass runs on this rank."""
    max_num_seqs: int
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
        return pages.parts(recent, sinks, self.layer.shape if self.prefill else None)

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        output: torch.Tensor,
        stored: list[Part],
        wanted: list[Part],
    ) -> None:
        """Store a step's parts, and attend to the leading ones that are `wanted`.

        Decodes are always wanted. Their tokens are encoded after the last layer, all at once.
        """
        context = get_forward_context()
        if _PASS_KEY not in context.additional_kwargs:
            context.additional_kwargs[_PASS_KEY] = _Pass(ForwardPass(), self.num_layers)
        shared = context.additional_kwargs[_PASS_KEY]
        kernels, cache, stores = shared.kernels, self._cache(), self.layer.source is None

        # A request may hit a prefix that another prefills in this step, so those pages come first.
        if stores and (prefills := [part for part in stored if not part.decodes]):
            for rows, batch, *_ in prefills:
                kernels.store(key[rows], value[rows], cache, batch)
            kernels.encode()

        direct = [part for part in wanted if part.chunks is None]

        def on_codes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor) -> None:
            for rows, batch, decodes, _ in direct:
                tensors, scoring = (q[rows], k[rows], v[rows]), self.layer.scoring
                kernels.attend(*tensors, cache, batch, scoring, out[rows], store=stores and decodes)

        if direct:
            end = direct[-1].rows.stop
            self.layer.absorbed(on_codes, query[:end], key, value, output[:end])
        for rows, _, _, chunks in wanted[len(direct) :]:
            assert self.prefill is not None
            assert chunks is not None
            self.prefill.attend(query[rows], key[rows], value[rows], cache, chunks, output[rows])

        shared.layers_left -= 1
        if not shared.layers_left:
            del context.additional_kwargs[_PASS_KEY]
        # A dummy run has its pages in the null block, so they are written before it is cleared.
        if not shared.layers_left or self.clears_null_block:
            kernels.encode()
        if self.clears_null_block:
            pool = context.no_compile_layers[self.names.pages].kv_cache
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
        keys, values, _ = self.codecs
        needed = tq_kernels.scratch_bytes(query, self.max_num_seqs, keys, values)
        if self.prefill is not None:
            expanded = self.layer.expand(key[:1], value[:1])
            slab = max(len(query), (self.layer.scoring.sliding_window or SLAB_TOKENS))
            # Decoded in float32, expanded, and copied once more by an engine that pads or joins.
            slabs = slab * (12 * key[0].numel() + 3 * sum(x.nbytes for x in expanded))
            merged = 12 * query.shape[:2].numel() * expanded[0].shape[-1]
            needed = max(needed, slabs + merged)
        # The encoder's queue holds one layer's chunk, or many layers' decodes.
        token_bytes = len(keys.mean) * self.codecs.token_dim * key.itemsize
        chunk = len(key) * token_bytes
        needed += max(chunk, min(QUEUE_BYTES, self.num_layers * chunk))
        query.new_empty(needed, dtype=torch.uint8)
