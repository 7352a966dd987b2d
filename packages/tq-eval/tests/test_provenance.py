import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch

from tq_eval.results import gpus
from tq_eval.results.file import read_results, resume
from tq_eval.results.provenance import Provenance, current_provenance, git_commit

PUBLISHED = Path(__file__).parents[3] / "docs/results"


def test_the_commit_is_that_of_the_checkout_which_tracks_the_source(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    tracked, installed = tmp_path / "tracked.py", tmp_path / "installed.py"
    tracked.touch()
    installed.touch()
    assert git_commit(tracked) is None
    git("init")
    git("add", tracked.name)
    git("commit", "--message=First")
    git("tag", "--annotate", "--message=Release", "v1")
    head = git("rev-parse", "HEAD").strip()
    assert git_commit(tracked) == head
    assert git_commit(installed) is None
    tracked.write_text("edited")
    assert git_commit(tracked) == f"{head}-dirty"


def test_json_starts_with_the_format_and_the_provenance(tq, tiny):
    assert tq("plan", tiny, "--memory", "1GiB", "--json", "out.json").exit_code == 0
    written = json.loads(Path("out.json").read_text())
    assert list(written.values())[:3] == ["turboquant-figures", 1, "plan"]
    assert list(written["provenance"]) == ["command", "machine", "commit", "versions"]
    assert torch.__version__.startswith(written["provenance"]["versions"]["torch"])


def test_a_file_whose_runs_have_no_commit_opens_whole_and_resumes(tmp_path):
    contents = (PUBLISHED / "needles-135m.jsonl").read_bytes()
    path = tmp_path / "results.jsonl"
    path.write_bytes(contents)
    old, run = read_results(path), current_provenance("transformers")
    assert len(old.entries) == contents.count(b"\n") - 1
    assert old.of(Provenance)[0].commit is None
    with resume(path, old.header) as results:
        results.add(run)
    assert path.read_bytes().startswith(contents)
    assert read_results(path).entries == [*old.entries, run]


@pytest.mark.parametrize(
    ("visible", "expected"), [(None, [0, 1, 2]), ("2, 0", [2, 0]), ("GPU-b", [1]), ("", [])]
)
def test_only_visible_gpus_are_counted(monkeypatch, visible, expected):
    three_gpus = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetHandleByUUID": ["GPU-a", "GPU-b", "GPU-c"].index,
        "nvmlDeviceGetName": lambda handle: f"card {handle}",
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(used=10**handle),
    }
    for name, function in three_gpus.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.gpu_names() == [f"card {index}" for index in expected]
    assert gpus.gpu_memory_used() == sum(10**index for index in expected)
