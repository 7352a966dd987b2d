"""Defines the kernels' arguments: one layer's memory, one step's sequences, and the scoring."""

import functools
from dataclasses import dataclass

import torch

from tq_core import Codec
from tq_kernels.layout import PageLayout

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

NO_SCORE = -1e30
"""A row's running maximum starts at this. It is finite, so that differences are never NaN."""

QUEUE_BYTES = 64 << 20
"""On a GPU, the new tokens that several layers queue for the encoder take at most this much."""

page_layout = functools.cache(PageLayout)


@dataclass(frozen=True, eq=False)
class LayerCache:
    """Holds one layer's codecs and memory pools, on one device. Only the last axes must be dense.

    - `pages`: uint8 `[blocks, num_kv_heads, layout.page_bytes]`. Every token is stored here.
    - `recent` and `sinks`: `[blocks, num_kv_heads, block_tokens, key_dim + value_dim]` in the
      model's dtype, holding exact copies of the newest tokens and of the first `num_sinks`.

    With `latent`, as in MLA, a value is the leading part of its key and nothing more is stored.
    `values` is then that part's codec, and `keys` is `ShapedCodec.join([values, rest])`.
    """

    keys: Codec
    values: Codec
    pages: torch.Tensor
    recent: torch.Tensor
    sinks: torch.Tensor
    num_sinks: int
    latent: bool = False

    def __post_init__(self) -> None:
        num_kv_heads = self.num_kv_heads
        dim = self.keys.dim if self.latent else self.keys.dim + self.values.dim
        check_tensor(
            "pages", self.pages, (None, num_kv_heads, self.layout.page_bytes), torch.uint8, self
        )
        check_tensor(
            "recent", self.recent, (None, num_kv_heads, None, dim), self.recent.dtype, self
        )
        check_tensor("sinks", self.sinks, (None, num_kv_heads, None, dim), self.recent.dtype, self)
        for codec in self.keys, self.values:
            check_tensor("a codec's mean", codec.mean, (num_kv_heads, None), torch.float32, self)
        if self.recent.dtype not in DTYPES:
            raise ValueError(f"exact tokens must be one of {DTYPES}, not {self.recent.dtype}")

    @functools.cached_property
    def layout(self) -> PageLayout:
        return page_layout(self.keys.segments, self.values.segments, self.latent)

    @property
    def value_offset(self) -> int:
        """Returns the index at which the value starts in an exact token."""
        return 0 if self.latent else self.keys.dim

    @functools.cached_property
    def num_kv_heads(self) -> int:
        return self.keys.mean.shape[0]


@dataclass(frozen=True, eq=False)
class Batch:
    """Describes the sequences of one step. Tensors are int32, on the cache's device.

    Sequence `i` has `seq_lens[i]` tokens, of which the last `query_starts[i + 1] - query_starts[i]`
    are new (perhaps none). They begin at row `query_starts[i] - query_starts[0]` of the step's
    queries, keys and values. Its queries read

    - positions from `num_sinks` up to `exact_starts[i]` from the pages;
    - positions below both of those from `sinks`;
    - older positions from `exact_starts[i]` on from `recent`;
    - and the new tokens, causally, from the step's own keys and values.

    The three tables are `[sequences, columns]` and name a pool's block for each run of positions.
    `recent_table` wraps around, so one column makes a ring buffer. Lengths and block
    numbers are trusted, since checking them would wait for the device.
    """

    query_starts: torch.Tensor
    seq_lens: torch.Tensor
    exact_starts: torch.Tensor
    page_table: torch.Tensor
    recent_table: torch.Tensor
    sink_table: torch.Tensor
    max_query_len: int

    def __post_init__(self) -> None:
        for name, tensor in vars(self).items():
            if isinstance(tensor, torch.Tensor):
                rows = self.size + 1 if name == "query_starts" else self.size
                shape = (rows, None) if name.endswith("table") else (rows,)
                _check(name, tensor, shape, torch.int32, self.seq_lens.device)

    @property
    def size(self) -> int:
        return self.seq_lens.shape[0]


@dataclass(frozen=True, eq=False)
class Scoring:
    """Describes how products of queries and keys become attention weights.

    Scores are `scale` times the product, then `soft_cap * tanh(score / soft_cap)`. A query sees
    only its last `sliding_window` tokens, itself included; earlier blocks may have been freed.
    `sink_logits`, float32 `[heads]`, are learned scores that take weight but have no value.
    """

    scale: float
    sliding_window: int | None = None
    soft_cap: float | None = None
    sink_logits: torch.Tensor | None = None

    def __post_init__(self) -> None:
        for name in "sliding_window", "soft_cap":
            if (value := getattr(self, name)) is not None and not 0 < value < 2**31:
                raise ValueError(f"{name} must be positive or None, not {value}")


ExpectedShape = tuple[int | None, ...]


def check_tensor(
    name: str, tensor: torch.Tensor, shape: ExpectedShape, dtype: torch.dtype, cache: LayerCache
) -> None:
    """Raises `ValueError` unless `tensor` fits, since the kernels work on raw addresses.

    A `None` in `shape` allows any size.
    """
    _check(name, tensor, shape, dtype, cache.pages.device)


def _check(
    name: str, tensor: torch.Tensor, shape: ExpectedShape, dtype: torch.dtype, device: torch.device
) -> None:
    sizes = tensor.shape
    if sizes != shape and (
        len(sizes) != len(shape)
        or any(wanted not in (None, size) for wanted, size in zip(shape, sizes, strict=True))
    ):
        wanted_shape = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted_shape}], not {list(sizes)}")
    if tensor.dtype != dtype or tensor.device != device:
        raise ValueError(
            f"{name} must be {dtype} on {device}, not {tensor.dtype} on {tensor.device}"
        )
    if sizes[-1] > 1 and tensor.stride(-1) != 1:
        raise ValueError(f"{name} must be contiguous in its last dimension")
