import copy
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tq_cache import Profile, ProfileError
from tq_cache.capture import recorder
from tq_cache.capture.identity import Identity
from tq_cache.hf import TurboQuantCache
from tq_core.storage import FileFormat


@pytest.fixture
def calibrations(monkeypatch):
    """Grows by one entry for each calibration."""
    calls, original = [], recorder.Recorder.measurements
    monkeypatch.setattr(
        recorder.Recorder, "measurements", lambda *args: calls.append(args) or original(*args)
    )
    return calls


def truncate(path):
    path.write_bytes(path.read_bytes()[:1000])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


def from_the_future(path):
    path.write_bytes(path.read_bytes().replace(b'"version":"1"', b'"version":"9"'))


def replace_with_weights(path):
    safetensors.torch.save_file({"weight": torch.ones(2)}, path)


DAMAGE = [
    (truncate, "damaged"),
    (flip_a_bit, "checksum"),
    (from_the_future, "format version 9"),
    (replace_with_weights, "not a TurboQuant profile"),
    (Path.unlink, "cannot read"),
]


def test_a_model_is_calibrated_once(make_model, profiles, calibrations):
    model = make_model()
    first = TurboQuantCache(model)
    assert TurboQuantCache(model, window=7).profile is first.profile
    loaded = TurboQuantCache(make_model()).profile
    assert len(calibrations) == 1
    assert sorted(path.suffix for path in profiles.iterdir()) == [".lock", ".safetensors"]
    assert torch.equal(loaded.layers[1].keys.metric, first.profile.layers[1].keys.metric)
    assert first.profile_nbytes > first.profile.nbytes > first.nbytes == 0


def test_one_changed_weight_or_setting_means_a_new_profile(make_model, model, calibrations):
    TurboQuantCache(model)
    model.model.embed_tokens.weight[201, 3] += 0.01
    TurboQuantCache(model)
    TurboQuantCache(make_model(rope_parameters={"rope_type": "default", "rope_theta": 5e5}))
    assert len(calibrations) == 3
    TurboQuantCache(make_model(pad_token_id=0, eos_token_id=7, use_cache=False))
    assert len(calibrations) == 3


@pytest.mark.parametrize(("damage", "cause"), DAMAGE)
def test_a_bad_cached_profile_is_rebuilt_but_a_named_one_is_refused(
    model, profiles, calibrations, damage, cause
):
    TurboQuantCache(copy.deepcopy(model))
    (path,) = profiles.glob("*.safetensors")
    damage(path)
    with pytest.raises(ProfileError, match=cause):
        TurboQuantCache(model, profile=path)
    TurboQuantCache(model)
    assert len(calibrations) == 2
    assert Profile.load(path).layers.keys() == {0, 1}


def test_another_models_profile_is_rebuilt_or_refused(make_model, model, profiles, calibrations):
    TurboQuantCache(copy.deepcopy(model))
    (path,) = profiles.glob("*.safetensors")
    TurboQuantCache(make_model(seed=1)).profile.save(path)
    with pytest.raises(ProfileError, match="other weights"):
        TurboQuantCache(model, profile=path)
    with pytest.raises(ProfileError, match="max_position_embeddings=2048, the model 4096"):
        TurboQuantCache(make_model(seed=1, max_position_embeddings=4096), profile=path)
    TurboQuantCache(model)
    assert len(calibrations) == 3


def test_a_named_profile_needs_no_calibration(make_model, tmp_path, monkeypatch, calibrations):
    TurboQuantCache(make_model()).profile.save(tmp_path / "mine")
    monkeypatch.setenv("TQ_CACHE_DIR", str(tmp_path / "elsewhere"))
    TurboQuantCache(make_model(), profile=tmp_path / "mine")
    assert len(calibrations) == 1


def test_a_failed_save_leaves_the_old_file_whole(model, profiles, monkeypatch):
    profile = TurboQuantCache(model).profile
    (path,) = profiles.glob("*.safetensors")

    def run_out_of_space(descriptor):
        os.ftruncate(descriptor, 100)
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", run_out_of_space)
    with pytest.raises(OSError, match="No space"):
        profile.save(path)
    assert [file for file in profiles.iterdir() if file.suffix != ".lock"] == [path]
    assert Profile.load(path).identity == profile.identity


def test_an_unwritable_folder_only_warns(model, profiles, caplog):
    profiles.touch()
    assert TurboQuantCache(model).profile.layers
    assert "TQ_CACHE_DIR" in caplog.text


def test_settings_that_a_library_adds_later_do_not_make_a_profile_stale():
    weights = [torch.ones(3)]
    assert Identity.of(weights, {"a": 1}).difference(Identity.of(weights, {"a": 1, "b": 2})) is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda x: x * torch.inf, "NaN or infinity"), (lambda x: x[:, :8], "expected .heads, dim.")],
)
def test_invalid_statistics_are_refused_by_the_files_name(tmp_path, change, cause):
    files = FileFormat("profile", 1)
    header, tensors = files.read(Path(__file__).with_name("profile-v1.safetensors"))
    files.write(tmp_path / "bad", header, tensors | {"3.keys.mean": change(tensors["3.keys.mean"])})
    with pytest.raises(ProfileError, match=f"bad does not hold valid statistics.*{cause}"):
        Profile.load(tmp_path / "bad")


def test_format_version_1_still_opens():
    profile = Profile.load(Path(__file__).with_name("profile-v1.safetensors"))
    assert profile.identity.config == {"head_dim": 16}
    keys, values = profile.layers[3]
    assert torch.equal(keys.mean, torch.arange(16.0)[None])
    assert torch.equal(values.metric, 3 * torch.eye(16)[None])
