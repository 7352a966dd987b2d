"""Models whose weights are quantized, so that calibration cannot read them as matrices."""

import pytest
import torch
from driving import EVERYTHING, decoded, error, ruin, using
from transformers import DynamicCache

from tq_cache import Profile, ProfileError
from tq_cache.capture.identity import Identity
from tq_cache.hf import TurboQuantCache


class PackedLinear(torch.nn.Module):
    """As in AWQ and GPTQ: 4-bit codes and their scales in buffers, and no `weight`."""

    def __init__(self, linear):
        super().__init__()
        self.in_features, self.gain = linear.in_features, 1
        self.register_buffer("scales", linear.weight.abs().amax(1, keepdim=True) / 7)
        codes = (linear.weight / self.scales + 8).round().to(torch.uint8)
        self.register_buffer("qweight", codes[:, ::2] | codes[:, 1::2] << 4)

    def forward(self, x):
        codes = torch.stack([self.qweight & 15, self.qweight >> 4], -1).flatten(1)
        return x @ ((codes - 8.0) * self.scales).T * self.gain


def packed(model):
    for module in list(model.model.modules()):
        for name, child in module.named_children():
            if isinstance(child, torch.nn.Linear):
                setattr(module, name, PackedLinear(child))
    return model


@pytest.mark.parametrize("kind", ["qwen3", "deepseek_v3"])
def test_packed_weights_are_calibrated(make_family, ids, kind):
    model = packed(make_family(kind))
    exact, cache = model(ids).logits[:, -16:], TurboQuantCache(model)
    assert 0.002 < (found := error(decoded(model, cache, ids), exact)) < 0.15
    ruin(cache)
    cache.crop(-1)
    assert error(model(ids[:, -1:], **using(model, cache)).logits, exact[:, -1:]) > 4 * found


def test_a_profile_is_keyed_to_packed_weights_too(make_family, tmp_path):
    model, path = packed(make_family("qwen3")), tmp_path / "profile"
    profile = TurboQuantCache(model).profile
    profile.save(path)
    model.model.layers[0].self_attn.k_proj.qweight[0, 0] ^= 1
    with pytest.raises(ProfileError, match="other weights"):
        TurboQuantCache(model, profile=path)
    # A profile that is keyed to the parameters alone cannot tell these weights from any others.
    by_parameters = Identity.of(model.model.parameters(), profile.identity.config)
    Profile(by_parameters, profile.layers).save(path)
    with pytest.raises(ProfileError, match="other weights"):
        TurboQuantCache(model, profile=path)


def test_mla_follows_an_adapter_that_is_switched_between_caches(make_family, ids):
    model = packed(make_family("deepseek_v3"))
    TurboQuantCache(model)
    model.model.layers[0].self_attn.kv_b_proj.gain = 1.05
    exact = decoded(model, DynamicCache(), ids)
    assert error(decoded(model, TurboQuantCache(model, window=EVERYTHING), ids), exact) < 1e-4


def test_mla_that_is_not_linear_in_its_latent_is_refused(make_family):
    model = make_family("deepseek_v3")
    model.model.layers[1].self_attn.kv_b_proj.bias = torch.nn.Parameter(
        torch.ones(256, device=model.device)
    )
    with pytest.raises(ValueError, match="not linear in the latent"):
        TurboQuantCache(model)
