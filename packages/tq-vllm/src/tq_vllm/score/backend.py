"""TurboQuant's attention backends, one for MHA and GQA and one for MLA."""

from typing import Any, ClassVar

import torch

from tq_cache import PRESETS
from tq_kernels.layout import MAX_WIDTH, WIDTH_MULTIPLE
from tq_vllm import host
from tq_vllm.checks import unsupported
from tq_vllm.score.base import BaseImpl, PooledBackend
from tq_vllm.score.metadata import Metadata, PagesBuilder
from tq_vllm.score.step import CompressedLayer, LayerStep


class TurboQuantImpl(BaseImpl):
    compressed: CompressedLayer
    """The codecs depend on the weights, so the worker binds this once it has loaded them."""

    def bind(self, compressed: CompressedLayer) -> None:
        self.compressed = compressed

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Metadata | None,
        output: torch.Tensor,
        **_: Any,
    ) -> None:
        """Stores the step's keys and values, and writes their attention to `output`."""
        if attn_metadata is None:
            # vLLM is measuring peak memory, and has no cache yet.
            self.compressed.reserve_scratch()
            output.zero_()
            return
        key, value = self.compressed.layer.resolve_shared_kv(key, value)
        step = LayerStep(self.compressed)
        step.store_prefills(key, value)
        step.attend_to_codes(step.split.on_codes, query, key, value, output)
        step.attend_with_engine(query, key, value, output)
        step.finish()


class TurboQuantMlaImpl(TurboQuantImpl):
    """Gets every token in `forward_mha`, because the metadata declares none to be a decode.

    vLLM's `forward_mqa` is not given the step's own keys, which the kernels read uncompressed.
    """

    def bind(self, compressed: CompressedLayer) -> None:
        super().bind(compressed)
        host.drop_mla_workspace(compressed.layer.module)

    def reserve_workspace(self) -> None:
        self.compressed.reserve_scratch()

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        *_: Any,
        output: torch.Tensor,
        **__: Any,
    ) -> None:
        """Queries on the codes are absorbed. The prefill engine expands the keys instead."""
        query, key, value, output = host.mla_tensors(q, kv_c_normed, k_pe, output)
        step = LayerStep(self.compressed)
        step.store_prefills(key, value)
        if parts := step.split.on_codes:
            end = parts[-1].rows.stop
            with self.compressed.layer.absorbed(query[:end], output[:end]) as (absorbed, latents):
                step.attend_to_codes(parts, absorbed, key, value, latents)
        step.attend_with_engine(query, key, value, output)
        step.finish()


class TurboQuantBackend(PooledBackend):
    supported_kv_cache_dtypes: ClassVar = list(PRESETS)
    builder = PagesBuilder
    implementation = TurboQuantImpl

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % WIDTH_MULTIPLE == 0 and head_size <= MAX_WIDTH


class TurboQuantMlaBackend(TurboQuantBackend):
    implementation = TurboQuantMlaImpl

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        """An MLA key has two segments, the latent and the RoPE key."""
        return head_size % WIDTH_MULTIPLE == 0 and head_size <= 2 * MAX_WIDTH


def select_backend(selector: Any) -> str:
    """Returns the backend's class name, and refuses a layer that it does not support."""
    backend = TurboQuantMlaBackend if selector.use_mla else TurboQuantBackend
    if reasons := backend.validate_configuration(device_capability=None, **selector._asdict()):
        raise unsupported(f"this model's attention ({', '.join(reasons)})")
    return ".".join(backend.full_cls_name())
