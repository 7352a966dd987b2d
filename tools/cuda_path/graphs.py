"""CUDA graphs, as recordings of PyTorch operators and kernel launches.

A replay repeats the recorded work on the recorded tensors, and runs none of the Python code that
chose it. As on a GPU, a value that was read on the host during capture is therefore frozen, and so
is every tensor's address. Unlike a real graph, a recording keeps its tensors alive and shares no
memory with other graphs.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cuda_path.patching import replace

_aten = torch.ops.aten
_SYNCHRONIZING = {_aten._local_scalar_dense, _aten.item, _aten.is_nonzero, _aten.nonzero}
_UNINITIALIZED = {
    _aten.empty,
    _aten.empty_like,
    _aten.empty_strided,
    _aten.new_empty,
    _aten.new_empty_strided,
}


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    capturing: ClassVar["Graph | None"] = None
    replays: ClassVar[int] = 0
    """Of all graphs in this process."""

    def __init__(self, keep_graph: bool = False) -> None:
        self.work: list[Callable[[], object]] = []

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        if Graph.capturing is not None:
            raise RuntimeError("another graph is being captured")
        Graph.capturing = self
        self._recording = contextlib.ExitStack()
        self._recording.enter_context(_OperatorRecorder())

    def capture_end(self) -> None:
        self._recording.close()
        Graph.capturing = None

    def replay(self) -> None:
        Graph.replays += 1
        with torch.inference_mode():
            for work in self.work:
                work()

    def reset(self) -> None:
        self.work.clear()


def submit(work: Callable[[], object]) -> None:
    """Do device work now or, during a capture, at every replay instead."""
    if Graph.capturing is None:
        work()
    else:
        Graph.capturing.work.append(work)


@contextlib.contextmanager
def capture(graph: Graph, *args: Any, **kwargs: Any) -> Iterator[None]:
    """Stands in for `torch.cuda.graph`."""
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def _storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _poison(tensor: torch.Tensor) -> None:
    """Scratch in a real graph holds what other kernels left there. 0xFF is NaN in any float."""
    ctypes.memset(_storage_address(tensor), 0xFF, tensor.untyped_storage().nbytes())


def _recompute(call: Callable[[], Any], outputs: dict[int, torch.Tensor]) -> None:
    """Run an operator again, and put its results at their captured addresses."""
    results = _tensors(call())
    for index, output in outputs.items():
        output.copy_(results[index])


class _OperatorRecorder(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        call = functools.partial(func, *args, **kwargs)
        if func.overloadpacket in _SYNCHRONIZING:
            raise RuntimeError(f"{func} waits for the device, which a graph capture forbids")
        if func.namespace == "vllm":
            # These operators are Python functions, attention among them. Record what they launch.
            with self:
                cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                return func.redispatch(cpu, *args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            return call()
        if func.namespace == "aten" and func.overloadpacket.__name__.endswith("_"):
            # A capture must not change existing tensors. In-place operators return their first.
            submit(call)
            return args[0]

        # Other operators run once now, because the caller needs their results' shapes.
        result = call()
        inputs = set(map(_storage_address, _tensors((args, kwargs))))
        outputs = {
            index: tensor.detach()
            for index, tensor in enumerate(_tensors(result))
            if _storage_address(tensor) not in inputs
        }
        if func.overloadpacket in _UNINITIALIZED:
            submit(functools.partial(_poison, result))
        elif outputs or func._schema.is_mutable:
            submit(functools.partial(_recompute, call, outputs))
        return result


def install() -> None:
    replace(
        torch.cuda,
        CUDAGraph=Graph,
        graph=capture,
        is_current_stream_capturing=lambda: Graph.capturing is not None,
    )
