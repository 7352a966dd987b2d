"""A real `vllm serve`, on loopback."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_SECONDS = 400


@contextlib.contextmanager
def serve(log, environment, *flags):
    """Gives a client, and the number of tokens that the server says its cache holds."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", MODEL, *flags]
    command += ["--host=127.0.0.1", f"--port={port}", "--kv-cache-memory-bytes=512M"]
    with log.open("w") as file:
        server = subprocess.Popen(
            command, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        capacity = re.findall(r"KV cache size: ([\d,]+) tokens", log.read_text())[-1]
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none") as client:
            yield client, int(capacity.replace(",", ""))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


# The client marks the completions API as deprecated, and vLLM still serves it.
@pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
def test_one_flag_gives_3_4_times_the_tokens_and_answers_concurrent_requests(
    tmp_path, user_environment
):
    # The most that bf16 could hold: 30 layers of 3 heads, with keys and values of 64.
    uncompressed = (512 << 20) // (30 * 3 * 2 * 64 * 2)
    with serve(tmp_path / "tq4.log", user_environment, "--kv-cache-dtype", "tq4") as (
        client,
        capacity,
    ):
        print(f"{capacity:,} tokens against {uncompressed:,}")
        assert capacity >= 3.4 * uncompressed

        def recall(word):
            # When the word is produced, its only mention is far outside the exact window.
            filler = "The rain kept falling on the quiet harbour all through the night. " * 6
            prompt = (
                f"Please remember this well. The secret word is {word}. {filler}The secret word is"
            )
            reply = client.completions.create(
                model=MODEL, prompt=prompt, max_tokens=4, temperature=0
            )
            return reply.choices[0].text

        words = ["walnut", "giraffe", "trumpet", "volcano"]
        with ThreadPoolExecutor(len(words)) as pool:
            for word, text in zip(words, pool.map(recall, words), strict=True):
                assert word in text
