"""Provides fused kernels that store keys and values in TurboQuant pages and attend to them."""

from tq_kernels.dispatch import ForwardPass, attend, check_device, read, scratch_bytes, step, store
from tq_kernels.layout import PAGE_TOKENS, PageLayout
from tq_kernels.paged import Batch, LayerCache, Scoring

__all__ = [
    "PAGE_TOKENS",
    "Batch",
    "ForwardPass",
    "LayerCache",
    "PageLayout",
    "Scoring",
    "attend",
    "check_device",
    "read",
    "scratch_bytes",
    "step",
    "store",
]
