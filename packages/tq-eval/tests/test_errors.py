"""A user's mistake gets a message, and one of ours keeps its traceback."""

import shutil
from pathlib import Path

import pytest

CALIBRATE = "calibrate", "--engine", "transformers", "-o"


@pytest.fixture
def model(tq, tiny):
    return Path(shutil.copytree(tiny, "model"))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_file_of_the_model_gets_a_message(refusal, model, name):
    (model / name).write_bytes((model / name).read_bytes()[:300])
    assert "cannot load the model model" in refusal(*CALIBRATE, "profile", model)


def test_an_unknown_dtype_gets_the_choices(refusal, model):
    assert "'bf16' is not one of 'auto'" in refusal(*CALIBRATE, "profile", model, "--dtype", "bf16")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_tq_calibrate_overwrites_only_a_profile(tq, refusal, model, name):
    before = (model / name).read_bytes()
    assert "would be overwritten" in refusal(*CALIBRATE, model / name, model)
    assert (model / name).read_bytes() == before
    assert [tq(*CALIBRATE, "profile", model).exit_code for _ in range(2)] == [0, 0]


def our_bug(*_):
    int("not a number")


def test_a_bug_keeps_its_traceback(tq, tiny, monkeypatch):
    monkeypatch.setattr("tq_eval.quality.compare.run_cache", our_bug)
    assert type(tq("compare", "--model", tiny, "--tokens", 300).exception) is ValueError


def test_a_bug_in_one_cache_is_shown_with_its_traceback(tq, tiny, monkeypatch):
    monkeypatch.setattr("tq_eval.caches._Fp8Cache.update", lambda *_, **__: our_bug())
    result = tq("eval", "--model", tiny, "--task", "text", "--length", 256, "--scored", 32)
    assert result.exit_code == 1
    assert "in our_bug" in result.stderr
    assert "tq4" in result.stdout
