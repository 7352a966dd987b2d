import json
import math
import re
from types import SimpleNamespace

import pytest
import torch

from tq_cache.hf.routing import cache_keyword
from tq_eval.cache_names import FP8
from tq_eval.caches import make_cache
from tq_eval.cli.options import DEFAULT_MODEL
from tq_eval.inputs import load_model, read_text
from tq_eval.quality.divergence import divergences

TEXT = "Crème brûlée, [red]twice[/red].\n" * 40


def table(output):
    rows = re.findall(r"^(\w+)(?: \(simulated\))? +(\d.*)%", output.replace(",", ""), re.MULTILINE)
    return {name: list(map(float, cells.split())) for name, cells in rows}


def test_on_a_real_model_tq4_is_smaller_and_closer_to_exact_than_fp8(tq):
    result = tq("compare", "--tokens", 512)
    assert result.exit_code == 0, result.output
    rows = table(result.stdout)
    assert list(rows) == ["exact", "fp8", "tq4"]
    assert "fp8 (simulated)" in result.stdout
    assert rows["fp8"][0] == 512 * 30 * 3 * 2 * 64
    assert rows["tq4"][0] < rows["fp8"][0]
    assert rows["exact"][2] == 0 < rows["tq4"][2] < rows["fp8"][2] / 2


@torch.no_grad()
def test_on_a_real_model_the_token_after_a_long_crop_is_closer_to_exact_than_with_fp8():
    model, tokenizer = load_model(DEFAULT_MODEL)
    ids = torch.tensor(tokenizer.encode(read_text(None, 200))[:900], device=model.device).view(
        6, 150
    )
    exact, found = model(ids[:, :111], logits_to_keep=1).logits[:, 0], {}
    for name, fed in (FP8, 110), ("tq4", 150):
        cache = make_cache(name, model, tokenizer)
        given = {cache_keyword(model): cache, "logits_to_keep": 1}
        model(ids[:, :fed], **given)
        if fed > 110:
            cache.crop(110 - fed)
        found[name] = divergences(exact, model(ids[:, 110:111], **given).logits[:, 0])[0].mean()
    assert found["tq4"] < found[FP8] / 2


def test_a_local_model_and_text_and_their_names_stay_text(tq, tiny, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    files = "--text", tmp_path / "text", "--json", tmp_path / "out.json"
    result = tq("compare", "--model", tiny, "--tokens", 285, *files)
    assert result.exit_code == 0, result.output
    assert "[bold]m" in result.stdout
    assert table(result.stdout)["fp8"][0] == 285 * 2 * 2 * 2 * 64
    assert json.loads((tmp_path / "out.json").read_text())["caches"][1]["bits"] == 8


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r\n"), ("utf-8-sig", "\n")])
def test_files_saved_on_windows_read_the_same(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    assert read_text(tmp_path / "text", 2048) == TEXT


@pytest.mark.parametrize(
    ("contents", "arguments", "message"),
    [
        (TEXT.encode("utf-16"), [], "not UTF-8"),
        (b"a\0b\0", [], "not UTF-8"),
        (b"", [], "has 0 tokens"),
        (b"", ["--preset", "tq9"], "unknown preset 'tq9'"),
        (b"", ["--tokens", 10**6], "at most 2024"),
        (b"", ["--model", "/no/such/folder"], "cannot load the model /no/such/folder"),
    ],
)
def test_bad_input_gets_a_message_and_no_traceback(
    tq, tiny, tmp_path, contents, arguments, message
):
    (tmp_path / "text").write_bytes(contents)
    result = tq(
        "compare", "--model", tiny, "--text", tmp_path / "text", "--tokens", 300, *arguments
    )
    assert isinstance(result.exception, SystemExit)
    assert result.exit_code == 1
    assert message in result.stderr


def test_running_out_of_memory_gets_a_message(refusal, tiny, monkeypatch):
    monkeypatch.setattr("tq_eval.quality.compare.run_cache", lambda *_: torch.empty(1 << 60))
    assert "can't allocate memory" in refusal("compare", "--model", tiny, "--tokens", 300)


def test_the_fp8_cache_rounds_to_every_e4m3_value_and_saturates():
    every = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    every = every[every.isfinite()].view(1, 1, 1, -1)
    cache = make_cache(FP8, SimpleNamespace(config=None), None)
    keys, values = cache.update(every * 1.02, torch.full_like(every, 1e5), 0)
    assert torch.equal(keys, every)
    assert (values == 448).all()


def test_divergence_on_a_worked_example():
    exact, other = torch.tensor([[0.75, 0.25, 0]]).log(), torch.tensor([[0.25, 0.5, 0.25]]).log()
    kl, agreement = divergences(exact, other)
    assert kl.item() == pytest.approx(0.75 * math.log(3) + 0.25 * math.log(0.5))
    assert agreement.item() == 0
