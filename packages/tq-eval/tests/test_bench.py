import inspect
import json
import os
import site
import subprocess
import sys
from pathlib import Path

import torch

from tq_eval.bench import rivals
from tq_eval.bench.kernel_cases import AttentionCase
from tq_eval.bench.timing import Timings
from tq_eval.quality import validate


def test_the_kernel_benchmark_rehearses_every_section_from_a_bare_checkout(tmp_path):
    """`-S` leaves out the workspace's own installation, and a GPU machine may lack the rest."""
    absent = "vllm nox faiss datasets lm_eval pynvml prometheus_client psutil matplotlib"
    for name in absent.split():
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    sources = Path(__file__).parents[2].glob("*/src")
    path = os.pathsep.join(map(str, [tmp_path, *sources, *site.getsitepackages()]))
    command = [sys.executable, "-S", "-m", "tq_eval", "bench", "kernels", "--rehearse"]
    table = subprocess.check_output(
        [*command, "--json", tmp_path / "out.json"],
        env=os.environ | {"PYTHONPATH": path, "COLUMNS": "200"},
        text=True,
    )
    assert table.count("(aim +10)") == 3
    written = json.loads((tmp_path / "out.json").read_text())
    sections = {row["case"].replace(",", " ").split()[0] for row in written["results"]}
    assert sections == {"copy", "decode", "skewed", "scaling", "prefill"}
    assert not written["failures"]
    assert written["provenance"]["command"].startswith("tq bench kernels --rehearse")


def test_one_failure_hides_no_other_result(tmp_path):
    log = Timings(torch.device("cpu"), tmp_path / "out.json")
    seconds = log.measure("case", {"broken": lambda: [lambda: 1 / 0], "sound": lambda: [int]})
    written = json.loads((tmp_path / "out.json").read_text())
    assert list(seconds) == [row["name"] for row in written["results"]] == ["sound"]
    assert "ZeroDivisionError" in written["failures"][0]["error"]


def test_the_call_to_vllms_builtin_fits_its_signature():
    call = rivals.builtin(AttentionCase(2, 32, 128), torch.device("cpu"))
    assert inspect.signature(call.func).bind(**call.keywords).arguments["mse_bits"] == 4


def test_generate_times_each_cache_at_each_context(tq, tiny):
    result = tq(
        "bench",
        "generate",
        "--model",
        tiny,
        "--preset",
        "tq3",
        "--context",
        64,
        "--context",
        600,
        "--json",
        "g.json",
    )
    assert result.exit_code == 0, result.output
    assert result.stdout.count("tq3") == 2
    rows = json.loads(Path("g.json").read_text())["results"]
    assert [row["context"] for row in rows] == [64, 64, 600, 600]
    assert "from 49 to 2048" in tq("bench", "generate", "--model", tiny).stderr


def test_search_reports_recall_beside_faiss(tq):
    result = tq("bench", "search", "--sentences", 400)
    assert result.exit_code == 0, result.output
    recalls = [float(line.split()[-3]) for line in result.stdout.splitlines() if "unbiased" in line]
    assert 0.5 < recalls[0] < recalls[1] < recalls[2] <= 1
    assert "RaBitQ" in result.stdout


def test_every_claim_validates(tq):
    result = tq("validate", "--json", "out.json")
    assert result.exit_code == 0, result.output
    checks = json.loads(Path("out.json").read_text())["checks"]
    assert result.stdout.count(" ok ") == sum(check["passed"] for check in checks) > 50


def test_validation_fails_when_theory_is_not_met(tq, monkeypatch):
    monkeypatch.setattr(validate, "SUITES", [validate.ranking])
    monkeypatch.setitem(validate.UNBIASED, 2, 0.05)
    result = tq("validate")
    assert result.exit_code == 1
    assert "FAILED" in result.stdout
