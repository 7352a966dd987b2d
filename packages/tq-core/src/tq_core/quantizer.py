"""What all vector quantizers share: validation, chunking, inner products and search."""

import abc
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from tq_core.codes import Codes
from tq_core.precision import without_autocast

Vectors = torch.Tensor | NDArray[Any]

MAX_MAGNITUDE = 1e30
"""Leaves float32 room for the sums in a rotation."""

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
    """Vectors are `[..., dim]` tensors or arrays. Results are float32 tensors on their device.

    A method supplies a linear map and says how codes expand in the mapped space. Inner products
    map the queries once, and never map the stored vectors back.
    """

    _methods: ClassVar[dict[str, type["Quantizer"]]] = {}

    def __init_subclass__(cls) -> None:
        Quantizer._methods.setdefault(cls.__name__, cls)

    def __init__(self, dim: int, **arguments: Any) -> None:
        self.dim = dim
        self.settings = {"method": type(self).__name__, "dim": dim, **arguments}

    def __repr__(self) -> str:
        return _describe(self.settings)

    @staticmethod
    def of(codes: Codes) -> "Quantizer":
        """The quantizer that made `codes`."""
        arguments = dict(codes.settings)
        if (method := arguments.pop("method")) not in Quantizer._methods:
            raise ValueError(f"these codes need the unknown method {method}; upgrade tq-core")
        return Quantizer._methods[method](**arguments)

    @staticmethod
    def check(codes: Codes) -> None:
        """Raises `ValueError` if a scale is not finite, or the tensors do not fit the settings."""
        method = Quantizer._methods.get(codes.settings["method"])
        found = codes.packed.shape[-1], codes.scales.shape[-1]
        if method and (sizes := method.code_sizes(codes.settings)) and sizes != found:
            raise ValueError(
                f"{_describe(codes.settings)} takes {sizes[0]} packed bytes and {sizes[1]} scales "
                f"a vector, not {found[0]} and {found[1]}"
            )
        if codes.scales.numel() and not all(x.isfinite() for x in codes.scales.aminmax()):
            raise ValueError("the scales hold NaN or infinity")

    @staticmethod
    def code_sizes(settings: dict[str, Any]) -> tuple[int, int] | None:
        """For methods to define, so that codes are checked: a vector's packed bytes and scales."""
        return None

    @without_autocast()
    def quantize(self, x: Vectors) -> Codes:
        """Raises `ValueError` for a wrong dimension, NaN, infinity or entries beyond 1e30."""
        x = self._as_tensor(x)
        chunks = x.reshape(-1, self.dim).split(max(1, _CHUNK_ENTRIES // self.dim))
        packed, scales = zip(*(self.encode(_checked(chunk)) for chunk in chunks), strict=True)
        return Codes(_joined(packed, x.shape[:-1]), _joined(scales, x.shape[:-1]), self.settings)

    @without_autocast()
    def dequantize(self, codes: Codes) -> torch.Tensor:
        result = codes.packed.new_empty((codes.shape.numel(), self.dim), dtype=torch.float32)
        for rows, expanded in self._expanded(codes, max(1, _CHUNK_ENTRIES // self.dim)):
            result[rows] = self.unmap(expanded)
        return result.view(*codes.shape, self.dim)

    @without_autocast()
    def inner_product(self, queries: Vectors, codes: Codes) -> torch.Tensor:
        """Of every query with every vector: the queries' leading shape, then the codes'."""
        mapped, leading = self._mapped(queries, codes)
        result = mapped.new_empty(len(mapped), codes.shape.numel())
        for columns, expanded in self._expanded(codes, max(1, _CHUNK_ENTRIES // self.dim)):
            result[:, columns] = mapped @ expanded.T
        return result.view((*leading, *codes.shape))

    @without_autocast()
    def search(self, queries: Vectors, codes: Codes, k: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Each query's `k` largest inner products, falling, and their indices in `codes`.

        Both are `[..., k]`. Beyond them, memory does not grow with the number of stored vectors.
        """
        if len(codes.shape) != 1:
            raise ValueError(f"search takes a flat list of codes, not shape {list(codes.shape)}")
        k = check_integer("k", k, 1, len(codes))
        mapped, leading = self._mapped(queries, codes)
        best = mapped.new_full((len(mapped), k), -torch.inf)
        indices = torch.zeros_like(best, dtype=torch.long)
        size = max(k, min(_SEARCH_VECTORS, 8 * _CHUNK_ENTRIES // self.dim))
        for columns, expanded in self._expanded(codes, size):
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
        """For methods to define: valid float32 `[n, dim]` as packed bytes and scales."""

    @abc.abstractmethod
    def expand(self, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """For methods to define: `encode`'s result as float32 vectors in the mapped space."""

    @abc.abstractmethod
    def map(self, x: torch.Tensor) -> torch.Tensor:
        """For methods to define: the linear map of `[n, dim]` queries."""

    @abc.abstractmethod
    def unmap(self, mapped: torch.Tensor) -> torch.Tensor:
        """For methods to define: the transpose of `map`."""

    def _as_tensor(self, x: Vectors) -> torch.Tensor:
        x = as_tensor(x)
        if x.shape[-1:] != (self.dim,):
            raise ValueError(f"expected vectors of shape [..., {self.dim}], got {list(x.shape)}")
        return x

    def _mapped(self, queries: Vectors, codes: Codes) -> tuple[torch.Tensor, torch.Size]:
        queries = self._as_tensor(queries).to(codes.packed.device)
        return self.map(_checked(queries.reshape(-1, self.dim))), queries.shape[:-1]

    def _expanded(self, codes: Codes, size: int) -> Iterator[tuple[slice, torch.Tensor]]:
        if codes.settings != self.settings:
            raise ValueError(f"these codes were made by {_describe(codes.settings)}, not by {self}")
        self.check(codes)
        packed, scales = (x.reshape(-1, x.shape[-1]) for x in (codes.packed, codes.scales))
        for first in range(0, len(packed), size):
            rows = slice(first, first + size)
            yield rows, self.expand(packed[rows], scales[rows])


def as_tensor(x: Vectors) -> torch.Tensor:
    """Arrays are copied only if PyTorch cannot view them."""
    if not isinstance(x, torch.Tensor):
        x = np.asarray(x)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # read-only is fine
            x = torch.from_numpy(np.require(x, x.dtype.newbyteorder("="), "C"))
    if x.is_complex():
        raise ValueError("the vectors must be real, not complex")
    return x.detach()


def _checked(x: torch.Tensor) -> torch.Tensor:
    x = x.float()
    if x.numel() and not all(abs(extreme) <= MAX_MAGNITUDE for extreme in x.aminmax()):
        raise ValueError(f"the vectors hold NaN or infinity, or entries beyond {MAX_MAGNITUDE}")
    return x


def _joined(chunks: tuple[torch.Tensor, ...], leading: torch.Size) -> torch.Tensor:
    return torch.cat(chunks).view(*leading, chunks[0].shape[-1])


def _describe(settings: dict[str, Any]) -> str:
    arguments = (f"{name}={value!r}" for name, value in settings.items() if name != "method")
    return f"{settings['method']}({', '.join(arguments)})"
