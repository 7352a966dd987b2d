"""Packs codes tightly: code `i` starts at bit `i * bits` of a little-endian stream."""

import math

import torch
from torch.nn.functional import pad


def check_bits(bits: int) -> None:
    if not isinstance(bits, int) or not 1 <= bits <= 8:
        raise ValueError(f"bits must be an integer from 1 to 8, not {bits!r}")


def packed_bytes(count: int, bits: int) -> int:
    return (count * bits + 7) // 8


def _regroup(fields: torch.Tensor, bits: int, new_bits: int, new_count: int) -> torch.Tensor:
    """Splits a stream of `bits`-bit fields into `new_count` fields of `new_bits` bits."""
    word_bits = math.lcm(bits, new_bits)
    word_dtype = torch.uint8 if word_bits <= 8 else torch.int64

    def shifts(step: int) -> torch.Tensor:
        return torch.arange(0, word_bits, step, dtype=word_dtype, device=fields.device)

    per_word = word_bits // bits
    grouped = pad(fields, (0, -fields.shape[-1] % per_word)).unflatten(-1, (-1, per_word))
    words = (grouped.to(word_dtype) << shifts(bits)).sum(-1, keepdim=True, dtype=word_dtype)
    cut = (words >> shifts(new_bits)) & (2**new_bits - 1)
    return cut.flatten(-2)[..., :new_count].to(torch.uint8).contiguous()


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs codes `[..., count]` below `2**bits` into uint8 `[..., ceil(count * bits / 8)]`."""
    check_bits(bits)
    return _regroup(codes, bits, 8, packed_bytes(codes.shape[-1], bits))


def unpack(packed: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """Reverses `pack`, and returns uint8 codes `[..., count]`."""
    check_bits(bits)
    if packed.shape[-1] != packed_bytes(count, bits):
        raise ValueError(
            f"{count} codes of {bits} bits take {packed_bytes(count, bits)} bytes, "
            f"not {packed.shape[-1]}"
        )
    return _regroup(packed, 8, bits, count)
