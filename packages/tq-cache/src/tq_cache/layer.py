"""The one description of an attention layer, which calibration, both engines and `tq plan` use."""

from dataclasses import dataclass
from typing import Any, NamedTuple

RECURRENT_TYPES = frozenset({"linear_attention", "conv", "hybrid", "hybrid_sliding"})
"""These entries of a transformers config's `layer_types` keep a recurrent state."""

_SUPPORTED_TYPES = RECURRENT_TYPES | {"full_attention", "sliding_attention", "moe", "mlp"}


def unsupported_layer_types(config: Any) -> list[str]:
    """Returns the entries of a transformers config's `layer_types` that TurboQuant cannot run."""
    return sorted(set(getattr(config, "layer_types", None) or ()) - _SUPPORTED_TYPES)


class LayerShape(NamedTuple):
    """The sizes of a layer's attention, on one rank.

    `key_dim` and `value_dim` are those that the cache holds. MLA has one KV head, whose key is the
    latent followed by the RoPE key, and whose value is the latent.
    """

    num_heads: int
    num_kv_heads: int
    key_dim: int
    value_dim: int
    sliding_window: int | None = None
    expanded_dims: tuple[int, int] | None = None
    """With MLA, the latent expands to a key and a value of these sizes for each query head."""

    @property
    def is_mla(self) -> bool:
        return self.expanded_dims is not None

    @property
    def token_dim(self) -> int:
        """A token has this many elements in each KV head. MLA stores its latent only once."""
        return self.key_dim if self.is_mla else self.key_dim + self.value_dim

    @property
    def stored_dims(self) -> tuple[int, int]:
        """Gives the sizes of the two encoded vectors. MLA's are the RoPE key and the latent."""
        return self.token_dim - self.value_dim, self.value_dim


@dataclass(eq=False)
class LayerSpec:
    """One attention layer of a model. Each engine extends it with its own handles."""

    number: int
    source: int
    """The layer reads the cache of the layer with this number, which is usually its own."""
    shape: LayerShape

    @property
    def owns_cache(self) -> bool:
        return self.source == self.number
