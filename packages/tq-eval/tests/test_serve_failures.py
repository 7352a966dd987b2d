import json
import sys
from pathlib import Path

import psutil
import pytest

from tq_eval.bench import processes, serve

pytest.importorskip("tq_vllm", reason="needs the vllm extra")


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setenv("TQ_VLLM_CPU", "1")
    script = Path(__file__).with_name("stand_in_vllm.py")
    monkeypatch.setattr(serve, "VLLM", [sys.executable, str(script)])
    monkeypatch.setattr(processes, "_POLL_SECONDS", 0.02)


def test_failures_and_stalls_are_reported_and_the_other_cases_finish(tq, tiny):
    command = "bench", "serve", "--model", tiny, "--context", 100, "--context", 200, "--timeout", 4
    rivals = "--rival", "dies", "--rival", "hangs", "--rival", "refuses"
    result = tq(*command, *rivals, "--json", "out.json")
    assert result.exit_code == 1
    loads = json.loads(Path("out.json").read_text())["loads"]
    assert [(load["cache"], load["status"]) for load in loads] == [
        *[("exact", "ok"), ("fp8", "failed"), ("dies", "failed"), ("hangs", "stalled")],
        *[("refuses", "failed"), ("tq4", "ok")],
        *[("exact", "ok"), ("fp8", "failed"), ("dies", "ok"), ("hangs", "ok")],
        *[("refuses", "ok"), ("tq4", "ok")],
    ]
    for cause in "no FP8 here", "OutOfMemoryError: no room", "more than 4 s", "63 of 64 requests":
        assert cause in result.stdout
    assert (loads[0]["capacity_tokens"], loads[0]["first_token_ms"]) == (12345, 30)
    assert loads[0]["peak_host_bytes"] > 1 << 20
    assert loads[10]["capacity_tokens"] is None, "a server with no metrics is still measured"
    assert loads[3]["output_tokens_per_second"] is None

    started = set(map(int, Path("pids").read_text().split()))
    running = [p for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"]
    assert not started & {process.pid for process in running}

    Path("pids").unlink()
    tq(*command, "--rival", "fp8")
    assert len(Path("pids").read_text().splitlines()) == 1, "only the failed case runs again"


def test_flags_that_would_spoil_the_comparison_are_refused(refusal, tiny):
    message = refusal("bench", "serve", "--model", tiny, "--", "--kv_cache_dtype=fp8")
    assert "sets --kv_cache_dtype=fp8 itself" in message
