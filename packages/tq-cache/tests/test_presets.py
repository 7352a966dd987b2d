import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tq_cache import PRESETS, get_preset
from tq_cache.hf import TurboQuantCache
from tq_cache.store.allocation import allocate_bits
from tq_cache.store.codecs import fit_codecs


@pytest.fixture
def profile(make_model):
    return TurboQuantCache(make_model(num_hidden_layers=4, head_dim=64)).profile


def code_bits(codec):
    return sum(segment.width * segment.bits for segment in codec.segments) / codec.dim


@pytest.mark.parametrize("name", PRESETS)
def test_a_presets_name_is_its_true_mean_code_bits(profile, name):
    bits = [
        code_bits(c) for layer in fit_codecs(profile, PRESETS[name]).values() for c in layer[:2]
    ]
    assert sum(bits) / len(bits) == (2.5 if name == "prod-k3v2" else float(name.lstrip("tqpaer-")))


def test_fixed_widths_and_skipped_layers(profile):
    codecs = fit_codecs(profile, get_preset("tq2", key_bits=4, skip_layers=[1]))
    assert list(codecs) == [0, 2, 3]
    assert [code_bits(layer.keys) for layer in codecs.values()] == [4, 4, 4]
    assert sum(code_bits(layer.values) for layer in codecs.values()) == 6


def test_bits_go_to_the_layer_whose_output_matters(make_model):
    model = make_model(num_hidden_layers=3)
    model.model.layers[1].self_attn.o_proj.weight *= 1e-3
    keys, values, _ = TurboQuantCache(model, "tq3")._codecs[1]
    assert (code_bits(keys), code_bits(values)) == (2, 2)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=30), st.sampled_from([2, 2.5, 3, 3.5, 4]))
def test_allocation_spends_its_budget_in_order_of_cost(costs, mean):
    bits = allocate_bits(costs, [64] * len(costs), [1] * len(costs), mean)
    assert sum(bits) == int(mean * len(costs))
    assert mean - 1 <= min(bits) <= max(bits) <= 4
    for cost, given_bits in zip(costs, bits, strict=True):
        assert all(b <= given_bits for c, b in zip(costs, bits, strict=True) if c + 1e-6 < cost)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tq3", {"key_bits": 5}, "key_bits must be 1, 2, 3 or 4"),
        ("paper-2.5", {"value_bits": 2}, "fixed widths"),
        ("tq4", {"skip_layers": 0}, "list of numbers"),
        ("tq4", {"skip_layers": [4]}, "cannot skip layer 4"),
        ("tq4", {"skip_layers": range(4)}, "every layer is skipped"),
    ],
)
def test_bad_options_are_refused(profile, name, options, message):
    with pytest.raises(ValueError, match=message):
        fit_codecs(profile, get_preset(name, **options))
