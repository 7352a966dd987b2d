"""What vLLM's backend selection sees. The worker routes the layers' real work elsewhere."""

from typing import Any, ClassVar

from vllm.v1.attention.backend import AttentionBackend, AttentionImpl
from vllm.v1.kv_cache_interface import KVCacheLayout

from tq_cache import PRESETS
from tq_kernels.layout import MAX_WIDTH, WIDTH_MULTIPLE
from tq_kernels.paged import DTYPES
from tq_vllm.config import unsupported
from tq_vllm.metadata import Builder, PagesBuilder, RecentBuilder

_MLA_SHAPE = {
    "kv_b_proj",
    "kv_lora_rank",
    "q_lora_rank",
    "qk_head_dim",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
}


class Arguments(AttentionImpl):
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

    def forward(self, *_: Any, **__: Any) -> None:
        raise RuntimeError("this layer was built outside TurboQuant's worker, and has no codecs")

    def do_kv_cache_update(self, *_: Any) -> None:
        """MLA layers ask for it separately, but the store is part of attention."""


class BaseBackend(AttentionBackend):
    supported_dtypes: ClassVar = list(DTYPES)
    builder: ClassVar[type] = Builder
    implementation: ClassVar[type] = Arguments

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


class SinksBackend(BaseBackend):
    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        # Only here do groups with different page sizes share blocks without being padded alike.
        return (KVCacheLayout.BLHNC,)


class RecentBackend(SinksBackend):
    builder = RecentBuilder


class TurboQuantBackend(SinksBackend):
    supported_kv_cache_dtypes: ClassVar = list(PRESETS)
    builder = PagesBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        # An MLA key is two segments.
        return head_size % WIDTH_MULTIPLE == 0 and head_size <= MAX_WIDTH * (1 + cls.is_mla())


class TurboQuantMlaBackend(TurboQuantBackend):
    @classmethod
    def is_mla(cls) -> bool:
        return True


def select_backend(selector: Any) -> str:
    """Refuse a layer that the backend does not declare support for."""
    backend = TurboQuantMlaBackend if selector.use_mla else TurboQuantBackend
    if reasons := backend.validate_configuration(device_capability=None, **selector._asdict()):
        raise unsupported(f"this model's attention ({', '.join(reasons)})")
    return ".".join(backend.full_cls_name())
