"""Multi-head latent attention (MLA), computed on the latent rather than on what it expands to."""

from dataclasses import dataclass
from typing import Any

import torch

from tq_cache.hf.replica import replicate
from tq_cache.hf.routing import AttentionCall, UnsupportedError

_TOLERANCE = 0.1
"""Leaves room for a projection that quantizes its input. A wrong layout is off by about one."""


@dataclass(frozen=True, eq=False)
class Expansion:
    """The linear maps, `[heads, latent, dim]`, from a latent to each head's key and value.

    A head's key is its expanded part followed by the RoPE key, which all heads share.
    """

    keys: torch.Tensor
    values: torch.Tensor
    nbytes: int
    """This is zero where both maps are views of the model's own weight."""
    projection_name: str
    """This names the projection within the decoder.

    Holding the module would keep a replica of it alive.
    """
    response: torch.Tensor

    @classmethod
    def of(
        cls, decoder: torch.nn.Module, call: AttentionCall, latent: torch.Tensor, rope: torch.Tensor
    ) -> "Expansion":
        """Finds the maps of a layer that cached `latent` and `rope`, and then made `call`."""
        projection, size = call.module.kv_b_proj, latent.shape[-1]
        # Probed, because the weight may be quantized or have an adapter.
        matrix = projection(torch.eye(size, dtype=latent.dtype, device=latent.device))
        nbytes = matrix.nbytes
        weight: Any = getattr(projection, "weight", None)
        is_plain = type(weight) is torch.nn.Parameter and weight.device == matrix.device
        if is_plain and weight.dtype == matrix.dtype and torch.equal(weight.T, matrix):
            matrix, nbytes = weight.detach().T, 0
        by_head = matrix.unflatten(1, (call.query.shape[1], -1)).transpose(0, 1)
        keys, values = by_head.tensor_split([-call.value.shape[-1]], -1)
        expanded = torch.cat([latent @ keys, rope.expand(-1, len(keys), -1, -1)], -1)
        for ours, theirs in (expanded, call.key), (latent @ values, call.value):
            difference = (ours.float() - theirs.float()).norm()
            if not difference <= _TOLERANCE * theirs.float().norm():
                raise UnsupportedError("MLA whose keys and values are not linear in the latent")
        name = next(name for name, module in decoder.named_modules() if module is projection)
        return cls(keys, values, nbytes, name, _response(projection, keys))

    def is_current(self, decoder: torch.nn.Module) -> bool:
        """Switching an adapter on or off changes the maps, though it changes no weight."""
        projection = replicate(decoder.get_submodule(self.projection_name))
        return torch.equal(_response(projection, self.keys), self.response)

    def absorb(self, query: torch.Tensor) -> torch.Tensor:
        """Maps `[batch, heads, tokens, dim]` queries to the latent and the RoPE key."""
        plain, rope = query.tensor_split([self.keys.shape[-1]], -1)
        absorbed = torch.einsum("bhtd,hld->bhtl", plain, self.keys.to(query.dtype))
        return torch.cat([absorbed.to(query.dtype), rope], -1)

    def expand(self, output: torch.Tensor) -> torch.Tensor:
        """Maps a result over latents, `[batch, tokens, heads, latent]`, to one over values."""
        return torch.einsum("bthl,hld->bthd", output, self.values.to(output.dtype)).contiguous()


def _response(projection: torch.nn.Module, keys: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return projection(keys.new_ones(1, keys.shape[1]))
