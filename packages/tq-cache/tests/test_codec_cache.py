"""Codecs that are read from disk are those that fitting gives, and the folder stays bounded."""

import os

import pytest
import torch

from tq_cache import Profile, get_preset
from tq_cache.capture.identity import Identity
from tq_cache.capture.profile import LayerStatistics
from tq_cache.hf import TurboQuantCache
from tq_cache.store import codec_cache, codecs
from tq_core import Statistics


def random_profile(seed=0, heads=2, key_dim=16):
    generator = torch.Generator().manual_seed(seed)

    def statistics(dim, cost):
        samples, queries = torch.randn(2, heads, 100, dim, generator=generator)
        return Statistics.measure(samples, cost * queries.mT @ queries)

    layers = {n: LayerStatistics(statistics(key_dim, 30**n), statistics(16, 1)) for n in range(3)}
    return Profile(Identity("weights", {}), layers)


def fit(profile, name="tq3", use_disk=True, options=None, **arguments):
    """The codecs' segments and tensors as lists, which compare exactly."""
    preset = get_preset(name, **options or {})
    return {
        (number, side, field): value.tolist() if torch.is_tensor(value) else value
        for number, layer in codecs.fit_codecs(
            profile, preset, use_disk=use_disk, **arguments
        ).items()
        for side in (0, 1)
        for field, value in vars(layer[side]).items()
    }


@pytest.fixture(autouse=True)
def folder(profiles, monkeypatch):
    monkeypatch.setattr(codec_cache, "_MIN_PROFILE_BYTES", 0)
    return profiles / "codecs"


@pytest.fixture
def forbid_fitting(monkeypatch):
    return lambda: monkeypatch.setattr(codecs, "fit_codec", lambda *_: pytest.fail("fitted"))


def test_each_profile_and_setting_gets_back_its_own_codecs(forbid_fitting):
    profile, mla = random_profile(), random_profile(heads=1, key_dim=32)
    cases = [
        (profile, {}),
        (random_profile(seed=1), {}),
        (profile, {"name": "tq4"}),
        (profile, {"options": {"key_bits": 2}}),
        (profile, {"options": {"value_bits": 2}}),
        (profile, {"options": {"skip_layers": [2]}}),
        (profile, {"sliding": {2}}),
        (profile, {"shard": {0: slice(0, 1)}}),
        (profile, {"shard": {0: slice(1, 2)}}),
        (profile, {"shard": {0: slice(0, 1)}, "options": {"skip_layers": [2]}}),
        (mla, {}),
        (mla, {"latent": True}),
    ]
    expected = [fit(each, use_disk=False, **arguments) for each, arguments in cases]
    assert [fit(each, **arguments) for each, arguments in cases] == expected
    forbid_fitting()
    assert [fit(each, **arguments) for each, arguments in cases] == expected


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, _: own[:500],
        lambda own, _: own[:-9] + bytes([own[-9] ^ 1]) + own[-8:],
        lambda own, _: own.replace(b"turboquant-codecs", b"turboquant-others"),
        lambda _, other: other,
    ],
)
def test_an_invalid_file_is_replaced(folder, caplog, forbid_fitting, damage):
    profile = random_profile()
    expected = fit(profile)
    (path,) = folder.iterdir()
    fit(random_profile(seed=1))
    (other,) = set(folder.iterdir()) - {path}
    path.write_bytes(damage(path.read_bytes(), other.read_bytes()))
    assert fit(profile) == expected
    assert str(path) in caplog.text
    forbid_fitting()
    assert fit(profile) == expected


def test_the_least_recently_used_files_are_evicted(folder, monkeypatch, forbid_fitting):
    first, second, third = map(random_profile, range(3))
    fit(first)
    fit(second)
    limit = 1.25 * sum(path.stat().st_size for path in folder.iterdir())
    monkeypatch.setattr(codec_cache, "_MAX_FOLDER_BYTES", limit)
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    (folder / "notes.txt").touch()
    fit(first)
    fit(third)
    assert sorted(path.suffix for path in folder.iterdir()) == [".codecs", ".codecs", ".txt"]
    forbid_fitting()
    fit(first)
    fit(third)


@pytest.mark.parametrize(
    ("limit", "size"), [("_MAX_FOLDER_BYTES", 1000), ("_MIN_PROFILE_BYTES", 1 << 20)]
)
def test_codecs_too_large_or_too_small_to_keep_are_not_written(folder, monkeypatch, limit, size):
    monkeypatch.setattr(codec_cache, limit, size)
    fit(random_profile())
    assert not folder.exists()


def test_an_unwritable_folder_changes_nothing(profiles):
    profiles.touch()
    assert fit(random_profile()) == fit(random_profile(), use_disk=False)


def test_a_second_start_in_transformers_fits_nothing(make_model, forbid_fitting):
    first = TurboQuantCache(make_model(max_position_embeddings=128))
    forbid_fitting()
    second = TurboQuantCache(make_model(max_position_embeddings=128), window=8)
    assert torch.equal(second._codecs[1].keys.analysis, first._codecs[1].keys.analysis)
