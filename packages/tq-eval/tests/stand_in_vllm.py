"""Plays `vllm serve` and `vllm bench serve`. The cache's name says how the server misbehaves."""

import http.client
import http.server
import json
import os
import subprocess
import sys
import time
from pathlib import Path

flags = dict(word[2:].partition("=")[::2] for word in sys.argv if word.startswith("--"))
address, dtype = (flags["host"], int(flags["port"])), flags.get("kv-cache-dtype")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/100" and dtype == "dies":
            print("torch.OutOfMemoryError: no room", flush=True)
            os._exit(1)
        if self.path == "/100" and dtype == "hangs":
            time.sleep(60)
        self.send_response(500 if self.path == "/100" and dtype == "refuses" else 200)
        self.end_headers()
        if self.path == "/metrics" and dtype != "refuses":
            self.wfile.write(b"# TYPE vllm:cache_config_info gauge\n")
            self.wfile.write(b'vllm:cache_config_info{kv_cache_size_tokens="12345"} 1.0\n')


if sys.argv[1] == "serve":
    worker = subprocess.Popen(["sleep", "60"])
    with Path("pids").open("a") as file:
        print(os.getpid(), worker.pid, file=file)
    print("WARNING 01-01 this may lead to OSError: too many files", flush=True)
    if dtype == "fp8":
        sys.exit("ValueError: no FP8 here")
    http.server.HTTPServer(address, Handler).serve_forever()
connection = http.client.HTTPConnection(*address)
connection.request("GET", "/" + flags["random-input-len"])
completed = int(flags["num-prompts"]) if connection.getresponse().status == 200 else 1
figures = {"median_ttft_ms": 30, "median_tpot_ms": 2, "output_throughput": 400}
Path(flags["result-dir"], flags["result-filename"]).write_text(
    json.dumps({"completed": completed, **figures})
)
