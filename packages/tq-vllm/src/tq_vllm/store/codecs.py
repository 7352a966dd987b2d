"""Fits this rank's codecs to a profile: at start-up, and in place after the weights change."""

from dataclasses import replace

import torch
from vllm.distributed import get_tensor_model_parallel_rank

from tq_cache import Preset, Profile
from tq_cache.store.codecs import LayerCodecs, fit_codecs
from tq_core import Codec
from tq_vllm.layers import VllmLayer
from tq_vllm.ranks import Ranks


def fit_rank_codecs(
    profile: Profile, preset: Preset, layers: dict[int, VllmLayer], latent: bool, ranks: Ranks
) -> dict[int, LayerCodecs]:
    """Returns CPU codecs for this rank's heads of the layers that have a cache of their own."""
    shard = {n: _rank_heads(layer) for n, layer in layers.items() if layer.owns_cache}
    sliding = ranks.union(n for n, layer in layers.items() if layer.scoring.sliding_window)
    return fit_codecs(profile, preset, latent, shard, sliding, use_disk=True)


def refit_in_place(codecs: LayerCodecs, profile: Profile, preset: Preset, layer: VllmLayer) -> None:
    """Overwrites the tensors of a layer's codecs with those that `profile` gives at the same bits.

    The block pool is laid out for these bits, and CUDA graphs hold the tensors' addresses.
    """
    if preset.method == "shaped":
        # With MLA, the keys' codec has the latent's segment first and the RoPE key's last.
        key_bits, value_bits = codecs.keys.segments[-1].bits, codecs.values.segments[0].bits
        preset = replace(preset, key_bits=key_bits, value_bits=value_bits)
    shard = {layer.number: _rank_heads(layer)}
    fitted = fit_codecs(profile, preset, codecs.latent, shard)[layer.number]
    _copy_tensors(codecs.keys, fitted.keys)
    _copy_tensors(codecs.values, fitted.values)


def _rank_heads(layer: VllmLayer) -> slice:
    rank, num_kv_heads = get_tensor_model_parallel_rank(), layer.shape.num_kv_heads
    return slice(rank * num_kv_heads, (rank + 1) * num_kv_heads)


def _copy_tensors(destination: Codec, source: Codec) -> None:
    for name, value in vars(source).items():
        if isinstance(value, torch.Tensor):
            getattr(destination, name).copy_(value)
