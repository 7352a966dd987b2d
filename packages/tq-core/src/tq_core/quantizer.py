"""Implements what all vector quantizers share: validation, chunking, inner products and search."""

import abc
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tq_core.codes import Codes
from tq_core.methods import METHODS, check_codes, describe_settings
from tq_core.precision import without_autocast

Vectors = torch.Tensor | NDArray[Any]

MAX_MAGNITUDE = 1e30
"""Entries up to this size cannot overflow float32 when a rotation sums them."""

_CHUNK_ENTRIES = 1 << 19
_SEARCH_QUERIES = 1024
_SEARCH_VECTORS = 8192


def check_integer(name: str, value: Any, low: int, high: int) -> int:
    if (
        not isinstance(value, int | np.integer)
        or isinstance(value, bool)
        or not low <= value <= high
    ):
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")
    return int(value)


class Quantizer(abc.ABC):
    """Quantizes `[..., dim]` tensors or arrays. Results are float32 tensors on the same device.

    A subclass supplies a linear map, and says how codes expand in the mapped space. Inner products
    map the queries once, and never map the stored vectors back.
    """

    def __init_subclass__(cls) -> None:
        METHODS.setdefault(cls.__name__, cls)

    def __init__(self, dim: int, **arguments: Any) -> None:
        self.dim = dim
        self.settings = {"method": type(self).__name__, "dim": dim, **arguments}

    def __repr__(self) -> str:
        return describe_settings(self.settings)

    @staticmethod
    def of(codes: Codes) -> "Quantizer":
        """Rebuilds the quantizer that made `codes`."""
        arguments = dict(codes.settings)
        if (method := arguments.pop("method")) not in METHODS:
            raise ValueError(f"these codes need the unknown method {method}; upgrade tq-core")
        return METHODS[method](**arguments)

    @staticmethod
    def check(codes: Codes) -> None:
        """Raises `ValueError` if a scale is not finite, or the tensors do not fit the settings."""
        check_codes(codes.packed, codes.scales, codes.settings)

    @staticmethod
    def code_sizes(settings: dict[str, Any]) -> tuple[int, int] | None:
        """Returns the packed bytes and scales per vector. Subclasses define it for `check`."""
        return None

    @without_autocast()
    def quantize(self, x: Vectors) -> Codes:
        """Raises `ValueError` for a wrong dimension, NaN, infinity or entries beyond 1e30."""
        x = self._as_tensor(x)
        chunks = x.reshape(-1, self.dim).split(max(1, _CHUNK_ENTRIES // self.dim))
        packed, scales = zip(
            *(self.encode(_checked_float32(chunk)) for chunk in chunks), strict=True
        )
        return Codes(
            _join_chunks(packed, x.shape[:-1]), _join_chunks(scales, x.shape[:-1]), self.settings
        )

    @without_autocast()
    def dequantize(self, codes: Codes) -> torch.Tensor:
        result = codes.packed.new_empty((codes.shape.numel(), self.dim), dtype=torch.float32)
        for rows, expanded in self._expand_chunks(codes, max(1, _CHUNK_ENTRIES // self.dim)):
            result[rows] = self.unmap(expanded)
        return result.view(*codes.shape, self.dim)

    @without_autocast()
    def inner_product(self, queries: Vectors, codes: Codes) -> torch.Tensor:
        """Returns every query's product with every vector, as `[*query_shape, *codes.shape]`."""
        mapped, leading = self._map_queries(queries, codes)
        result = mapped.new_empty(len(mapped), codes.shape.numel())
        for columns, expanded in self._expand_chunks(codes, max(1, _CHUNK_ENTRIES // self.dim)):
            result[:, columns] = mapped @ expanded.T
        return result.view((*leading, *codes.shape))

    @without_autocast()
    def search(self, queries: Vectors, codes: Codes, k: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each query's `k` largest inner products, descending, and their indices.

        Both are `[..., k]`. Beyond them, memory does not grow with the number of stored vectors.
        """
        if len(codes.shape) != 1:
            raise ValueError(f"search takes a flat list of codes, not shape {list(codes.shape)}")
        k = check_integer("k", k, 1, len(codes))
        mapped, leading = self._map_queries(queries, codes)
        best = mapped.new_full((len(mapped), k), -torch.inf)
        indices = torch.zeros_like(best, dtype=torch.long)
        size = max(k, min(_SEARCH_VECTORS, 8 * _CHUNK_ENTRIES // self.dim))
        for columns, expanded in self._expand_chunks(codes, size):
            for first in range(0, len(mapped), _SEARCH_QUERIES):
                rows = slice(first, first + _SEARCH_QUERIES)
                scores, found = (mapped[rows] @ expanded.T).topk(
                    min(k, len(expanded)), sorted=False
                )
                best[rows], kept = torch.cat([best[rows], scores], 1).topk(k)
                indices[rows] = torch.cat([indices[rows], found + columns.start], 1).gather(1, kept)
        return best.view(*leading, k), indices.view(*leading, k)

    @abc.abstractmethod
    def encode(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Converts validated float32 vectors `[n, dim]` to packed bytes and scales."""

    @abc.abstractmethod
    def expand(self, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Converts the result of `encode` to float32 vectors in the mapped space."""

    @abc.abstractmethod
    def map(self, x: torch.Tensor) -> torch.Tensor:
        """Applies the method's linear map to `[n, dim]` queries."""

    @abc.abstractmethod
    def unmap(self, mapped: torch.Tensor) -> torch.Tensor:
        """Applies the transpose of `map`."""

    def _as_tensor(self, x: Vectors) -> torch.Tensor:
        x = as_tensor(x)
        if x.shape[-1:] != (self.dim,):
            raise ValueError(f"expected vectors of shape [..., {self.dim}], got {list(x.shape)}")
        return x

    def _map_queries(self, queries: Vectors, codes: Codes) -> tuple[torch.Tensor, torch.Size]:
        queries = self._as_tensor(queries).to(codes.packed.device)
        return self.map(_checked_float32(queries.reshape(-1, self.dim))), queries.shape[:-1]

    def _expand_chunks(self, codes: Codes, size: int) -> Iterator[tuple[slice, torch.Tensor]]:
        if codes.settings != self.settings:
            maker = describe_settings(codes.settings)
            raise ValueError(f"these codes were made by {maker}, not by {self}")
        self.check(codes)
        packed, scales = (x.reshape(-1, x.shape[-1]) for x in (codes.packed, codes.scales))
        for first in range(0, len(packed), size):
            rows = slice(first, first + size)
            yield rows, self.expand(packed[rows], scales[rows])


def as_tensor(x: Vectors) -> torch.Tensor:
    """Returns `x` as a real tensor. An array is copied only if PyTorch cannot view it."""
    if not isinstance(x, torch.Tensor):
        x = np.asarray(x)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # read-only is fine
            x = torch.from_numpy(np.require(x, x.dtype.newbyteorder("="), "C"))
    if x.is_complex():
        raise ValueError("the vectors must be real, not complex")
    return x.detach()


def _checked_float32(x: torch.Tensor) -> torch.Tensor:
    x = x.float()
    if x.numel() and not all(abs(extreme) <= MAX_MAGNITUDE for extreme in x.aminmax()):
        raise ValueError(f"the vectors hold NaN or infinity, or entries beyond {MAX_MAGNITUDE}")
    return x


def _join_chunks(chunks: tuple[torch.Tensor, ...], leading: torch.Size) -> torch.Tensor:
    return torch.cat(chunks).view(*leading, chunks[0].shape[-1])
