"""`tq bench serve`: a real server for each cache, loaded by vLLM's own benchmark client."""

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

from tq_eval.bench.processes import Child, Failure, child, gpu_bytes
from tq_eval.errors import UserError
from tq_eval.files import parse_json, read_utf8
from tq_eval.inputs import load_config, revision
from tq_eval.names import vllm_dtype
from tq_eval.provenance import this_run
from tq_eval.requirements import require_vllm
from tq_eval.results import Header, Load, Results, resume
from tq_eval.summary import loads
from tq_eval.terminal import note, progress_bars

VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
_HOST = "127.0.0.1"
_OUR_FLAGS = "--kv-cache-dtype", "--host", "--port", "--uds", "--served-model-name"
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
) -> Results:
    """Runs the cases that have not succeeded in the result file yet."""
    require_vllm()
    for flag in workload.flags:
        if flag.partition("=")[0].replace("_", "-") in _OUR_FLAGS:
            raise UserError(f"tq bench serve sets {flag} itself; remove it")
    load_config(workload.model)
    settings = asdict(workload) | {"revision": revision(workload.model)}
    settings |= {package: version(package) for package in ("vllm", "tq-vllm")}
    header = Header(model=settings.pop("model"), engine="vllm", settings=settings)
    with resume(output, header) as results, progress_bars() as progress, _exiting_on_signals():
        logs = results.path.with_suffix(".logs")
        logs.mkdir(exist_ok=True)
        note(f"Results go to {results.path}, and the servers' logs to {logs}.")
        done = {(load.cache, load.context) for load in loads(results) if load.status == "ok"}
        work = {c: [n for n in workload.contexts if (c, n) not in done] for c in caches}
        bars = {c: progress.add_task(c, total=len(n), start=False) for c, n in work.items() if n}
        if bars:
            results.add(this_run("vllm"))
        for cache, bar in bars.items():
            progress.start_task(bar)
            for load in _Cases(workload, cache, timeout, logs).run(work[cache]):
                results.add(load)
                progress.advance(bar)
    return results


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """By default these end Python at once, which would leave a server holding the GPU."""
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
class _Cases:
    workload: Workload
    cache: str
    timeout: int
    logs: Path

    def run(self, contexts: list[int]) -> Iterator[Load]:
        """After a failed load the next gets a new server. A failed start-up fails them all."""
        left = list(contexts)
        while left:
            capacity, idle = None, gpu_bytes()
            try:
                with self._server(left[0]) as (server, port):
                    sizes = re.findall(r"KV cache size: ([\d,]+) tokens", server.output())
                    capacity = int(sizes[-1].replace(",", "")) if sizes else 0
                    while left:
                        figures = self._load(server, port, left[0], idle)
                        yield self._result(left.pop(0), capacity, status="ok", **figures)
            except Failure as failure:
                for _ in range(len(left) if capacity is None else 1):
                    yield self._result(
                        left.pop(0), capacity, status=failure.status, cause=str(failure)
                    )

    def _result(self, context: int, capacity: int | None, **fields: Any) -> Load:
        return Load(cache=self.cache, context=context, capacity_tokens=capacity or None, **fields)

    def _log(self, kind: str, context: int) -> Path:
        return self.logs / re.sub(r"[^\w.-]", "-", f"{self.cache}-{kind}-{context}.log")

    @contextlib.contextmanager
    def _server(self, context: int) -> Iterator[tuple[Child, int]]:
        with socket.create_server((_HOST, 0)) as probe:
            port = probe.getsockname()[1]
        load = self.workload
        longest = max(load.contexts) + load.output_tokens + _SPARE_TOKENS
        # The warm-up request repeats the first prompt, which must not be a prefix hit.
        command = [*VLLM, "serve", load.model, f"--max-model-len={longest}"]
        command += ["--no-enable-prefix-caching", *load.flags, f"--host={_HOST}", f"--port={port}"]
        command += [f"--kv-cache-dtype={vllm_dtype(self.cache)}"]
        with child("the server", command, self._log("server", context)) as server:
            server.wait_for(lambda: _healthy(port), "start-up", self.timeout)
            yield server, port

    def _load(self, server: Child, port: int, context: int, idle_gpu: int) -> dict[str, Any]:
        load, host, gpu = self.workload, [0], [idle_gpu]
        with tempfile.TemporaryDirectory() as folder:
            arguments = {
                "model": load.model,
                "host": _HOST,
                "port": port,
                "dataset-name": "random",
                "random-input-len": context,
                "random-output-len": load.output_tokens,
                "num-prompts": load.requests,
                "max-concurrency": load.concurrency,
                "num-warmups": 1,
                "temperature": 0,
                "seed": 0,
                "result-dir": folder,
                "result-filename": "client.json",
            }
            command = [*VLLM, "bench", "serve", "--ignore-eos", "--save-result", "--disable-tqdm"]
            command += [f"--{name}={value}" for name, value in arguments.items()]
            with child("the client", command, self._log("client", context)) as client:

                def finished() -> bool:
                    host.append(server.host_bytes())
                    gpu.append(gpu_bytes())
                    return client.process.poll() is not None

                server.wait_for(finished, "the load", self.timeout)
                if client.process.returncode:
                    raise (client if _healthy(port) else server).failure()
            found = parse_json(read_utf8(Path(folder, "client.json")), "the client's result")
        if lost := load.requests - found["completed"]:
            if not _healthy(port):
                raise server.failure()
            raise Failure(f"{lost} of {load.requests} requests failed (see {client.log.name})")
        return {
            "first_token_ms": found["median_ttft_ms"],
            "per_token_ms": found["median_tpot_ms"],
            "output_tokens_per_second": found["output_throughput"],
            "peak_host_bytes": max(host),
            "peak_gpu_bytes": max(gpu) - idle_gpu or None,
        }


def _healthy(port: int) -> bool:
    try:
        with contextlib.closing(http.client.HTTPConnection(_HOST, port, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.client.OK
    except (OSError, http.client.HTTPException):
        return False
