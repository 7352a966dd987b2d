"""`tq bench serve` starts a vLLM server for each cache, and loads it with vLLM's own client."""

import contextlib
import http.client
import re
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from tq_eval.bench.processes import ChildProcess, ProcessFailure, run_child
from tq_eval.cache_names import vllm_dtype
from tq_eval.errors import UserError, require_vllm
from tq_eval.files import parse_json, read_utf8
from tq_eval.inputs import load_config, revision
from tq_eval.report.terminal import note, progress_bars
from tq_eval.results import summary
from tq_eval.results.file import ResultFile, ResultHeader, ServingResult, resume
from tq_eval.results.gpus import gpu_memory_used
from tq_eval.results.provenance import current_provenance

VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
_HOST = "127.0.0.1"
_RESERVED_FLAGS = "--kv-cache-dtype", "--host", "--port", "--uds", "--served-model-name"
_SPARE_TOKENS = 64
"""The client's random prompts come out a few tokens longer or shorter than asked."""


@dataclass(frozen=True)
class Workload:
    model: str
    contexts: list[int]
    output_tokens: int
    requests: int
    concurrency: int
    flags: list[str]


def bench_serve(
    workload: Workload, caches: list[str], timeout: int, output: Path | None
) -> ResultFile:
    """Runs the cases that have not succeeded in the result file yet."""
    require_vllm()
    for flag in workload.flags:
        if flag.partition("=")[0].replace("_", "-") in _RESERVED_FLAGS:
            raise UserError(f"tq bench serve sets {flag} itself; remove it")
    load_config(workload.model)
    settings = asdict(workload) | {"revision": revision(workload.model)}
    settings |= {package: version(package) for package in ("vllm", "tq-vllm")}
    header = ResultHeader(model=settings.pop("model"), engine="vllm", settings=settings)
    with resume(output, header) as results, progress_bars() as progress, _exiting_on_signals():
        logs = results.path.with_suffix(".logs")
        logs.mkdir(exist_ok=True)
        note(f"Results go to {results.path}, and the servers' logs to {logs}.")
        succeeded = {(c.cache, c.context) for c in summary.serving(results) if c.status == "ok"}
        pending, bars = {}, {}
        for cache in caches:
            if contexts := [n for n in workload.contexts if (cache, n) not in succeeded]:
                pending[cache] = contexts
                bars[cache] = progress.add_task(cache, total=len(contexts), start=False)
        if pending:
            results.add(current_provenance("vllm"))
        for cache, contexts in pending.items():
            progress.start_task(bars[cache])
            for result in _ServerBenchmark(workload, cache, timeout, logs).run(contexts):
                results.add(result)
                progress.advance(bars[cache])
    return results


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into `SystemExit`, so that no server is left holding the GPU."""
    usual = {
        number: signal.signal(number, lambda number, _: sys.exit(128 + number))
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) == signal.SIG_DFL
    }
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


@dataclass(frozen=True)
class _ServerBenchmark:
    """Measures one cache at several prompt lengths."""

    workload: Workload
    cache: str
    timeout: int
    logs: Path

    def run(self, contexts: list[int]) -> Iterator[ServingResult]:
        """Yields a result for each prompt length.

        After a failed load, the next length gets a new server. A failed start-up fails them all.
        """
        remaining = list(contexts)
        while remaining:
            started, capacity = False, None
            idle_gpu_bytes = gpu_memory_used()
            try:
                with self._server(remaining[0]) as (server, port):
                    started, capacity = True, _capacity_tokens(port)
                    while remaining:
                        figures = self._apply_load(server, port, remaining[0], idle_gpu_bytes)
                        yield self._result(remaining.pop(0), capacity, status="ok", **figures)
            except ProcessFailure as failure:
                num_failed = 1 if started else len(remaining)
                for context in remaining[:num_failed]:
                    yield self._result(context, capacity, status=failure.status, cause=str(failure))
                del remaining[:num_failed]

    def _result(self, context: int, capacity: int | None, **fields: Any) -> ServingResult:
        return ServingResult(cache=self.cache, context=context, capacity_tokens=capacity, **fields)

    def _log_path(self, role: str, context: int) -> Path:
        return self.logs / re.sub(r"[^\w.-]", "-", f"{self.cache}-{role}-{context}.log")

    @contextlib.contextmanager
    def _server(self, context: int) -> Iterator[tuple[ChildProcess, int]]:
        """Starts a server on a free port, and yields it with the port once it is healthy."""
        with socket.create_server((_HOST, 0)) as probe:
            port = probe.getsockname()[1]
        workload = self.workload
        max_model_len = max(workload.contexts) + workload.output_tokens + _SPARE_TOKENS
        command = [
            *VLLM,
            "serve",
            workload.model,
            f"--max-model-len={max_model_len}",
            # The warm-up request repeats the first prompt, which must not be a prefix hit.
            "--no-enable-prefix-caching",
            *workload.flags,
            f"--host={_HOST}",
            f"--port={port}",
            f"--kv-cache-dtype={vllm_dtype(self.cache)}",
        ]
        with run_child("the server", command, self._log_path("server", context)) as server:
            server.wait_for(lambda: _is_healthy(port), "start-up", self.timeout)
            yield server, port

    def _client_command(self, port: int, context: int, result_path: Path) -> list[str]:
        arguments = {
            "model": self.workload.model,
            "host": _HOST,
            "port": port,
            "dataset-name": "random",
            "random-input-len": context,
            "random-output-len": self.workload.output_tokens,
            "num-prompts": self.workload.requests,
            "max-concurrency": self.workload.concurrency,
            "num-warmups": 1,
            "temperature": 0,
            "seed": 0,
            "result-dir": result_path.parent,
            "result-filename": result_path.name,
        }
        command = [*VLLM, "bench", "serve", "--ignore-eos", "--save-result", "--disable-tqdm"]
        return command + [f"--{name}={value}" for name, value in arguments.items()]

    def _apply_load(
        self, server: ChildProcess, port: int, context: int, idle_gpu_bytes: int
    ) -> dict[str, Any]:
        """Runs the client while sampling memory, and returns fields of a `ServingResult`."""
        host_samples, gpu_samples = [0], [idle_gpu_bytes]
        with tempfile.TemporaryDirectory() as folder:
            result_path = Path(folder, "client.json")
            command = self._client_command(port, context, result_path)
            with run_child("the client", command, self._log_path("client", context)) as client:

                def finished() -> bool:
                    host_samples.append(server.host_bytes())
                    gpu_samples.append(gpu_memory_used())
                    return client.process.poll() is not None

                server.wait_for(finished, "the load", self.timeout)
                if client.process.returncode:
                    culprit = client if _is_healthy(port) else server
                    raise culprit.failure()
            measured = parse_json(read_utf8(result_path), "the client's result")
        requests = self.workload.requests
        if lost := requests - measured["completed"]:
            if not _is_healthy(port):
                raise server.failure()
            raise ProcessFailure(f"{lost} of {requests} requests failed (see {client.log.name})")
        return {
            "first_token_ms": measured["median_ttft_ms"],
            "per_token_ms": measured["median_tpot_ms"],
            "output_tokens_per_second": measured["output_throughput"],
            "peak_host_bytes": max(host_samples),
            "peak_gpu_bytes": (max(gpu_samples) - idle_gpu_bytes) or None,
        }


def _get(port: int, path: str) -> str | None:
    """Returns the body of the server's response, or `None` unless its status is 200."""
    try:
        with contextlib.closing(http.client.HTTPConnection(_HOST, port, timeout=5)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read().decode() if response.status == http.client.OK else None
    except (OSError, http.client.HTTPException):
        return None


def _is_healthy(port: int) -> bool:
    return _get(port, "/health") is not None


def _capacity_tokens(port: int) -> int | None:
    """Returns the KV cache's capacity from `/metrics`. `--disable-log-stats` withholds it."""
    for family in text_string_to_metric_families(_get(port, "/metrics") or ""):
        if family.name == "vllm:cache_config_info":
            for sample in family.samples:
                if (tokens := sample.labels.get("kv_cache_size_tokens", "")).isdigit():
                    return int(tokens)
    return None
