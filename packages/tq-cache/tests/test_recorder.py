"""The recorder and the fitted codecs, against attention written out and differentiated."""

import pytest
import torch

from tq_cache import PRESETS, Profile
from tq_cache.capture.identity import Identity
from tq_cache.capture.recorder import OutputMap, Recorder, join_shards, weigh
from tq_cache.layer import LayerShape, LayerSpec
from tq_cache.store.codecs import fit_codecs
from tq_kernels import Scoring

TOKENS, HEADS, DIM, LATENT = 72, 4, 16, 32
RULES = {
    "plain": Scoring(0.4),
    "sliding": Scoring(0.4, sliding_window=50),
    "capped": Scoring(0.4, soft_cap=1.5),
    "sinks": Scoring(0.4, sink_logits=torch.tensor([-1.0, 2, 4, 6])),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def operands(kv_heads=2, dim=DIM):
    return [torch.randn(heads, TOKENS, dim) for heads in (HEADS, kv_heads, kv_heads)]


def record(scoring, query, key, value, output_map=None, number=0):
    """Every layer reads the cache of layer 0."""
    shape = LayerShape(len(query), len(key), key.shape[-1], value.shape[-1])
    recorder, inputs = Recorder(), (x.expand(2, -1, -1, -1) for x in (query, key, value))
    output = recorder.attend(
        LayerSpec(number, 0, shape), scoring, output_map or OutputMap(), *inputs
    )
    assert torch.equal(output[0], output[1])
    return output[0], recorder.measurements(1)[number]


def attention(scoring, products):
    scores = products * scoring.scale
    if scoring.soft_cap:
        scores = scoring.soft_cap * torch.tanh(scores / scoring.soft_cap)
    visible = torch.ones(TOKENS, TOKENS).tril().triu(1 - (scoring.sliding_window or TOKENS))
    weights = scores.exp() * visible
    extra = 0 if scoring.sink_logits is None else scoring.sink_logits.exp()[:, None, None]
    return weights / (weights.sum(-1, keepdim=True) + extra)


@pytest.mark.parametrize("rules", [*RULES, "latent"])
def test_outputs_and_metrics_match_differentiated_attention(rules, monkeypatch):
    monkeypatch.setattr("tq_cache.capture.recorder._QUERY_EMPHASIS", 1)
    scoring, projection = RULES.get(rules, RULES["plain"]), torch.nn.Linear(HEADS * DIM, 8)
    readout, expansion = projection.weight.detach().T.view(HEADS, DIM, 8), None
    query, key, value = operands()
    if rules == "latent":
        query, key, _ = operands(1, LATENT + DIM)
        value, expansion = key[..., :LATENT], torch.randn(HEADS, LATENT, DIM)
        readout = expansion @ readout
    with torch.no_grad():
        output, found = record(scoring, query, key, value, OutputMap(projection, expansion))

    keys, values = (x.repeat_interleave(HEADS // len(key), 0) for x in (key, value))
    products = (query @ keys.mT).requires_grad_()
    weights = attention(scoring, products)
    torch.testing.assert_close(output, weights @ values, atol=1e-4, rtol=0)
    added = weights @ values @ readout
    assert found.energy == pytest.approx(added[:, 4:].square().sum().item() / TOKENS, rel=1e-4)

    compressed = torch.ones(TOKENS, TOKENS).tril(-32) * (torch.arange(TOKENS) >= 4)
    slopes = [torch.autograd.grad(x.sum(), products, retain_graph=True)[0] for x in added.unbind(2)]
    stake = (torch.stack(slopes).square() * compressed).sum((0, 3))
    exposure = (weights.square() * compressed).sum((1, 2))
    metrics = (query * stake[..., None]).mT @ query, readout @ readout.mT * exposure[:, None, None]
    for side, by_head in zip(found.statistics, metrics, strict=True):
        expected = by_head.detach().unflatten(0, (len(key), -1)).sum(1) / TOKENS
        assert (side.metric - expected).norm() < 1e-3 * expected.norm()


def test_a_shared_cache_is_weighed_for_all_its_readers():
    (query, key, value), scoring = operands(), RULES["plain"]
    own = record(scoring, query, key, value)[1]
    reader = record(scoring, 2 * query.flip(0), key, value, number=1)[1]
    shared, apart = weigh({0: own, 1: reader}), weigh({0: own, 1: reader._replace(source=1)})
    assert list(shared) == [0]
    for both, first, second in zip(shared[0], apart[0], apart[1], strict=True):
        torch.testing.assert_close(both.metric, first.metric + second.metric)
        torch.testing.assert_close(both.covariance, first.covariance)


def test_shards_join_into_the_whole_layer():
    (query, key, value), scoring = operands(), RULES["plain"]
    shards = [
        record(scoring, part, key[rank, None], value[rank, None])[1]
        for rank, part in enumerate(query.chunk(2))
    ]
    joined, whole = join_shards(shards), record(scoring, query, key, value)[1]
    assert joined.energy == pytest.approx(whole.energy)
    for ours, expected in zip(joined.statistics, whole.statistics, strict=True):
        torch.testing.assert_close(vars(ours), vars(expected))


def profile_of(scoring, *tensors):
    return Profile(Identity("", {}), weigh({0: record(scoring, *tensors)[1]}))


def test_a_shards_codecs_are_those_of_its_heads():
    profile = profile_of(RULES["plain"], *operands())
    whole, part = (
        fit_codecs(profile, PRESETS["tq3"], shard=s)[0] for s in (None, {0: slice(1, 2)})
    )
    assert part.layout == whole.layout
    torch.testing.assert_close(part.keys.synthesis, whole.keys.synthesis[1:])


def test_a_window_within_the_exact_tokens_still_gives_usable_codecs():
    query, key, value = operands()
    profile = profile_of(Scoring(0.4, sliding_window=16), query, key, value)
    codec = fit_codecs(profile, PRESETS["tq4"])[0].keys
    assert (codec.decode(*codec.encode(key)) - key).norm() < 0.2 * key.norm()


def test_latent_codecs_store_the_latent_once_beside_the_rope_key():
    query, key, _ = operands(1, LATENT + DIM)
    output_map = OutputMap(expansion=torch.randn(HEADS, LATENT, DIM))
    profile = profile_of(Scoring(0.1), query, key, key[..., :LATENT], output_map)
    codecs = fit_codecs(profile, PRESETS["tq4"], latent=True)[0]
    assert [segment.width for segment in codecs.keys.segments] == [LATENT, DIM]
    assert codecs.layout.token_bytes == (LATENT + DIM) // 2 + 4
    keys = codecs.keys.decode(*codecs.keys.encode(key))
    assert (keys - key).norm() < 0.2 * key.norm()
    latents = codecs.values.decode(*codecs.values.encode(key[..., :LATENT]))
    torch.testing.assert_close(keys[..., :LATENT], latents, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="not defined for MLA"):
        fit_codecs(profile, PRESETS["paper-3.5"], latent=True)
