"""The commands on the real vLLM, in processes of their own."""

import os
import subprocess
import sys

import pytest
import torch

from tq_eval.bench.serve import Workload, bench_serve
from tq_eval.results.file import ScoredSample, ServingResult, read_results

pytest.importorskip("tq_vllm", reason="needs the vllm extra")

MEMORY = 16 << 20
SPY = """
import gc, sys
from tq_eval.cli import app
from tq_eval.engines.scheduler import SteppingScheduler

def schedule(self, *args, usual=SteppingScheduler.schedule, **kwargs):
    step = usual(self, *args, **kwargs)
    print(step.total_num_scheduled_tokens, file=steps, flush=True)
    return step

# vLLM's full collections take seconds at each of the three starts.
gc.collect = lambda generation=1, collect=gc.collect: collect(generation)
steps, SteppingScheduler.schedule = open("steps", "w"), schedule
app(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    loopback = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    for name, value in loopback.items():
        monkeypatch.setenv(name, value)
    if not torch.cuda.is_available():
        monkeypatch.setenv("TQ_VLLM_CPU", "1")


@pytest.fixture
def tiny(tiny, tmp_path):
    """vLLM takes a folder's name for a pattern."""
    (tmp_path / "model").symlink_to(tiny)
    return str(tmp_path / "model")


def test_vllm_takes_the_same_steps_as_transformers_and_agrees_with_it(evaluate, tiny, tmp_path):
    options = ["--task=text", "--task=needle", "--length=400", "--scored=32", "--samples=1"]
    options += ["--needles=1", "--distractors=1", "--dtype=float32"]
    command = [sys.executable, "-c", SPY, "eval", "--model", tiny, "--engine=vllm", *options]
    command += ["--output=vllm.jsonl", f'--engine-args={{"kv_cache_memory_bytes": {MEMORY}}}']
    subprocess.run(command, check=True, env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    ours, theirs = evaluate(*options), read_results(tmp_path / "vllm.jsonl").of(ScoredSample)
    assert [(s.cache, s.id) for s in ours] == [(s.cache, s.id) for s in theirs]
    assert theirs[0].values["nll"] == pytest.approx(ours[0].values["nll"], rel=1e-3)
    assert theirs[1].answer.rstrip("\ufffd") == ours[1].answer.rstrip("\ufffd")
    for index in 2, 4:
        assert 0.5 < sum(theirs[index].values["kl"]) / sum(ours[index].values["kl"]) < 2
    assert theirs[2].bits == pytest.approx(8, rel=0.01)
    steps = [size for size in map(int, (tmp_path / "steps").read_text().split()) if size]
    assert steps[:34] == [32, 335] + [1] * 32
    assert steps[36:38] == [32, 32], "the question follows the context in short steps"


def test_a_real_server_under_vllms_own_client(tiny, tmp_path):
    workload = Workload(tiny, [100], 4, 2, 2, [f"--kv-cache-memory-bytes={MEMORY}"])
    (load,) = bench_serve(workload, ["tq4"], 400, tmp_path / "serve.jsonl").of(ServingResult)
    assert load.status == "ok", load.cause
    assert load.capacity_tokens > MEMORY // (2 * 2 * 2 * 64 * 2)
    assert min(load.first_token_ms, load.per_token_ms, load.output_tokens_per_second) > 0
    assert load.peak_host_bytes > MEMORY
