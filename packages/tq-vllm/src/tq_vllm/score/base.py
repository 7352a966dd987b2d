"""What the plugin's backends share: TurboQuant's, its companions' and the CPU's dense one."""

from typing import Any, ClassVar

from vllm.v1.attention.backend import AttentionBackend, AttentionImpl
from vllm.v1.kv_cache_interface import KVCacheLayout

from tq_kernels.paged import DTYPES
from tq_vllm.checks import unsupported
from tq_vllm.score.metadata import Builder

_MLA_SHAPE = {
    "kv_b_proj",
    "kv_lora_rank",
    "q_lora_rank",
    "qk_head_dim",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
}


class BaseImpl(AttentionImpl):
    """Keeps a layer's arguments, and refuses the variants that backend selection never sees."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Any = None,
        **extras: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype
        self.logits_soft_cap, self.sinks = logits_soft_cap, sinks
        self.alibi_slopes = alibi_slopes
        for name, value in extras.items():
            if value is not None and name not in _MLA_SHAPE:
                raise unsupported(f"attention with {name}")

    def do_kv_cache_update(self, *_: Any) -> None:
        """An MLA layer calls this first, but these backends store while they attend."""


class BaseBackend(AttentionBackend):
    supported_dtypes: ClassVar = list(DTYPES)
    builder: ClassVar[type] = Builder
    implementation: ClassVar[type] = BaseImpl

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @classmethod
    def get_impl_cls(cls) -> type:
        return cls.implementation

    @classmethod
    def get_builder_cls(cls) -> type:
        return cls.builder

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False


class PooledBackend(BaseBackend):
    """A backend whose cache shares vLLM's block pool with caches of other page sizes."""

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        # In any other layout, vLLM pads the pages of all groups to one size.
        return (KVCacheLayout.BLHNC,)
