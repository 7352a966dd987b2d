"""Calibration on the bundled files and on the user's own text."""

import copy
import hashlib
from pathlib import Path

import pytest
import torch
from driving import feed, using

from tq_cache import UsageError
from tq_cache.capture.sample import calibration_sample
from tq_cache.capture.text import CalibrationText, own_text_digest
from tq_cache.hf import TurboQuantCache
from tq_cache.hf.calibration import calibrated_positions

DNA, DIGITS = "GATTACACCGT" * 50, "3141592653" * 55


class ByteTokenizer:
    def encode(self, text, **_):
        return list(text.encode())


def sample_of(text):
    return calibration_sample(ByteTokenizer().encode, 256, 8192, text=text)


def own_passages(own):
    """The passages that follow the bundled ones, without the quotations that end each."""
    bundled = sample_of(CalibrationText()).ids[:, 0, :768]
    ids = sample_of(CalibrationText.of(own)).ids[:, 0, :768]
    assert torch.equal(ids[: len(bundled)], bundled)
    return [bytes(row.tolist()).decode() for row in ids[len(bundled) :]]


@pytest.fixture
def model(make_model):
    return make_model(max_position_embeddings=512, num_hidden_layers=1)


def make_cache(model, **arguments):
    return TurboQuantCache(model, tokenizer=ByteTokenizer(), **arguments)


def load(path, model, **arguments):
    return TurboQuantCache.load(path, model, tokenizer=ByteTokenizer(), **arguments)


def test_a_short_text_adds_one_passage():
    assert own_passages(DNA) == [(2 * DNA)[:768]]


@pytest.mark.parametrize("section_length", [1000, 1_000_000])
def test_a_long_text_is_sampled_from_start_to_end(section_length):
    passages = own_passages("".join(letter * section_length for letter in "abcdefgh"))
    assert passages == [a * 384 + b * 384 for a, b in ("ab", "cd", "ef", "gh")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "too short"),
        (" \n" * 1000, "too short"),
        ("notes.txt", "'notes.txt' has 9 characters"),
        (Path("notes.txt"), "must be a string.*read_text"),
    ],
)
def test_a_text_that_cannot_be_used_is_refused(model, text, cause):
    with pytest.raises(UsageError, match=cause):
        make_cache(model, text=text)


def test_a_text_is_not_ignored_for_want_of_a_tokenizer(model):
    with pytest.raises(UsageError, match="needs the model's tokenizer"):
        TurboQuantCache(model, text=DNA)


def test_each_text_has_its_own_profile_in_memory_and_on_disk(model, profiles, capsys):
    texts = None, DNA, DIGITS
    means = [make_cache(model, text=text).profile.layers[0].values.mean for text in texts]
    assert len({tuple(mean.flatten().tolist()) for mean in means}) == len(texts)
    assert "Calibrating TurboQuant: 100%" in capsys.readouterr().err
    for same in model, copy.deepcopy(model):
        for text, mean in zip(texts, means, strict=True):
            assert torch.equal(make_cache(same, text=text).profile.layers[0].values.mean, mean)
    assert "Calibrating" not in capsys.readouterr().err
    assert len(list(profiles.glob("*.safetensors"))) == len(texts)


def test_a_saved_cache_needs_its_text_or_its_profile(model, ids, tmp_path):
    cache, path, profile = make_cache(model, text=DNA), tmp_path / "cache", tmp_path / "profile"
    feed(model, cache, ids[:1, :100])
    cache.save(path)
    cache.profile.save(profile)
    expected = feed(model, cache, ids[:1, 100:101])
    for given in {"text": DNA}, {"profile": profile}, {"text": DNA, "profile": profile}:
        assert torch.equal(feed(model, load(path, model, **given), ids[:1, 100:101]), expected)
    for text in None, DIGITS:
        with pytest.raises(UsageError, match="the profile of another text"):
            load(path, model, text=text)
    with pytest.raises(UsageError, match="was not calibrated on this text"):
        make_cache(model, text=DIGITS, profile=profile)


def test_a_wider_profile_keeps_the_text_or_warns(model, tmp_path, caplog):
    def widened(cache):
        position = torch.tensor([[600]], device=model.device)
        model(torch.ones_like(position), position_ids=position, **using(model, cache))
        assert calibrated_positions(cache.profile.identity) == 1024
        return own_text_digest(cache.profile.identity)

    cache = make_cache(model, text=DNA)
    cache.profile.save(tmp_path / "profile")
    assert widened(cache) == CalibrationText.of(DNA).own_digest
    assert "without your text" not in caplog.text
    assert widened(make_cache(model, profile=tmp_path / "profile")) is None
    assert "without your text" in caplog.text


def test_a_cache_saved_with_one_bundled_file_opens_without_its_profile(
    model, ids, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(CalibrationText, "of", lambda _: CalibrationText(bundled_count=1))
        cache = make_cache(model)
    assert "bundled_texts" not in cache.profile.identity.config
    feed(model, cache, ids[:1, :100])
    cache.save(tmp_path / "cache")
    monkeypatch.setenv("TQ_CACHE_DIR", str(tmp_path / "empty"))
    loaded = load(tmp_path / "cache", copy.deepcopy(model))
    assert loaded.profile.digest() == cache.profile.digest() != make_cache(model).profile.digest()


@pytest.mark.parametrize(
    ("bundled_count", "digest"), [(1, "46d39d3800204363"), (3, "b5a337599ba6eec4")]
)
def test_the_samples_that_saved_caches_depend_on_do_not_change(bundled_count, digest):
    """The encoder keeps every fourth byte, to give about as many tokens as a real one."""
    text = CalibrationText(bundled_count=bundled_count)
    sample = calibration_sample(lambda x: list(x.encode()[::4]), 256, 8192, 4096, text)
    assert hashlib.sha256(str([x.tolist() for x in sample]).encode()).hexdigest()[:16] == digest
