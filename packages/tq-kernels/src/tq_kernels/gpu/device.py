"""Inspects each GPU once, for the properties that the launcher needs."""

import functools
import itertools
import warnings
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tq_core import Segment
from tq_kernels.gpu.lookup import levels, parts_of, planes_of
from tq_kernels.layout import FIELDS, from_planes, num_planes

_COLUMNS = 1024


class Gpu(NamedTuple):
    """Describes a GPU. `arch` is 90 for sm_90, and `use_ptx` selects the inline PTX look-up."""

    arch: int
    multiprocessors: int
    use_ptx: bool


@triton.jit
def _look_up_all(
    packed: tl.tensor, out: tl.tensor, BITS: tl.constexpr, COLUMNS: tl.constexpr, PTX: tl.constexpr
) -> None:
    columns = tl.arange(0, COLUMNS)
    planes = ()
    for plane in tl.static_range(planes_of(BITS)):
        planes += (tl.load(packed + plane * COLUMNS + columns),)
    parts = levels(planes, BITS, out.dtype.element_ty, PTX)
    for part in tl.static_range(parts_of(BITS)):
        tl.store(out + columns * parts_of(BITS) + part, parts[part])


def lookup_is_right(device: torch.device, use_ptx: bool) -> bool:
    """Tests whether the device decodes every byte value, at every width, as the layout says."""
    generator = torch.Generator().manual_seed(0)
    for bits, dtype in itertools.product(FIELDS, (torch.bfloat16, torch.float16)):
        count = _COLUMNS * num_planes(bits)
        packed = torch.randperm(count, generator=generator, device="cpu").to(torch.uint8)
        table = torch.tensor(Segment(1, bits).levels, dtype=dtype, device="cpu")
        expected = table[from_planes(packed, bits).int()]
        found = torch.empty_like(expected, device=device)
        _look_up_all[(1,)](packed.to(device), found, bits, _COLUMNS, use_ptx)
        if not torch.equal(found.cpu(), expected):
            return False
    return True


@functools.cache
def inspect_device(device: torch.device) -> Gpu:
    """Returns the GPU's properties, or raises `RuntimeError` if the kernels cannot run on it.

    The first call synchronises with the device, so it must come before any CUDA graph capture.
    """
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip or properties.major < 8:
        raise RuntimeError(
            f"TurboQuant's GPU kernels need an NVIDIA GPU from Ampere (sm_80) on, not "
            f"{properties.name}. Use the CPU, or an uncompressed cache."
        )
    with torch.cuda.device(device):
        use_ptx = lookup_is_right(device, use_ptx=True)
    if not use_ptx:
        warnings.warn(
            f"the PTX table look-up gave wrong values on {properties.name}; "
            "using the slower portable one",
            RuntimeWarning,
            stacklevel=2,
        )
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count, use_ptx)
