"""A new cache's profile is that of the model as it is now, whatever torch's settings are."""

import contextlib
import copy
import types

import pytest
import torch
from driving import decoded

from tq_cache import ProfileError
from tq_cache.hf import TurboQuantCache


def assert_same_statistics(found, expected):
    tensors = found._tensors(), expected._tensors()
    torch.testing.assert_close(*tensors, atol=0, rtol=0)


def key_means(model):
    return TurboQuantCache(model).profile.layers[0].keys.mean


def edit_data(model, other):
    for own, new in zip(model.parameters(), other.parameters(), strict=True):
        own.data.copy_(new)


def load_state_dict(model, other):
    model.load_state_dict(other.state_dict())


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("replace_weights", [edit_data, load_state_dict])
def test_the_profile_follows_replaced_weights(make_model, replace_weights, mode):
    with mode():
        model, other = make_model(), make_model(seed=1)
        TurboQuantCache(model)
        replace_weights(model, other)
        assert_same_statistics(TurboQuantCache(model).profile, TurboQuantCache(other).profile)


class LoraLinear(torch.nn.Module):
    """Has the attributes by which PEFT switches its layers."""

    adapter_layer_names = ("deltas",)

    def __init__(self, base):
        super().__init__()
        self.base, self.active_adapters, self.disable_adapters = base, ["a"], False
        self.scaling = {"a": 1.0, "b": 1.0}
        self.deltas = torch.nn.ParameterDict({n: torch.randn_like(base.weight) for n in "ab"})

    def forward(self, x):
        active = [] if self.disable_adapters else self.active_adapters
        return self.base(x) + sum(x @ self.deltas[n].T * self.scaling[n] for n in active)


@pytest.mark.parametrize(
    "switch", [{"active_adapters": ["b"]}, {"disable_adapters": True}, {"scaling": {"a": 2.0}}]
)
def test_the_profile_follows_an_adapter_switch(model, tmp_path, switch):
    attention = model.model.layers[0].self_attn
    layer = attention.k_proj = LoraLinear(attention.k_proj)
    before, first = vars(layer).copy(), key_means(model)
    TurboQuantCache(model).profile.save(tmp_path / "named")
    vars(layer).update(switch)
    assert not torch.allclose(key_means(model), first, rtol=0.1)
    with pytest.raises(ProfileError, match="other active adapters"):
        TurboQuantCache(model, profile=tmp_path / "named")
    vars(layer).update(before)
    assert torch.equal(key_means(model), first)


def test_the_profile_follows_a_buffer_of_the_checkpoint(model):
    projection = model.model.layers[0].self_attn.k_proj
    model.model.register_buffer("gain", torch.ones(1, device=model.device))
    projection.register_forward_hook(lambda _, __, keys: keys * model.model.gain)
    first = key_means(model)
    model.model.gain.fill_(2)
    torch.testing.assert_close(key_means(model), 2 * first, atol=0.2, rtol=0)
    assert not torch.equal(key_means(model), first)


def test_the_profile_follows_offloaded_weights(model):
    """As accelerate offloads a layer: its hook holds the weight, and a new `forward` applies it."""
    projection = model.model.layers[0].self_attn.k_proj
    weights = {"weight": projection.weight.data}
    projection._hf_hook = types.SimpleNamespace(weights_map=weights, place_submodules=False)
    projection.forward = lambda x: x @ weights["weight"].T
    projection.to("meta")
    first = key_means(model)
    weights["weight"] = weights["weight"].flip(0)
    assert not torch.allclose(key_means(model), first, rtol=0.1)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "setting",
    [
        lambda device: torch.autocast(device.type, torch.bfloat16),
        lambda _: default_dtype(torch.bfloat16),
        lambda _: default_dtype(torch.float64),
        lambda _: torch.device("meta"),
        lambda _: torch.inference_mode(),
    ],
    ids=["autocast", "bfloat16", "float64", "meta", "inference"],
)
@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_torchs_settings_do_not_taint_calibration(
    make_family, ids, tmp_path, monkeypatch, kind, setting
):
    model = make_family(kind)
    clean = TurboQuantCache(other := copy.deepcopy(model))
    monkeypatch.setenv("TQ_CACHE_DIR", str(tmp_path / "empty"))
    with setting(model.device):
        TurboQuantCache(model)
    cache = TurboQuantCache(model)
    assert_same_statistics(cache.profile, clean.profile)
    found = decoded(model.requires_grad_(True), cache, ids[:1, :80])
    assert torch.equal(found, decoded(other.requires_grad_(True), clean, ids[:1, :80]))
