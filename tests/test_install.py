"""The packages as users get them: built, then installed in clean environments elsewhere."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PACKAGES = sorted(path.name for path in (ROOT / "packages").iterdir())
DTYPES = """
import vllm.config.cache, vllm.plugins
vllm.plugins.load_general_plugins()
print(*vllm.config.cache.KV_CACHE_DTYPES)
"""
ORIGINS = """
import json
from importlib.metadata import distributions
print(json.dumps({d.name.lower(): d.read_text("direct_url.json") for d in distributions()}))
"""


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    """Built from source distributions, so that those are complete too."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(["uv", "build", "--all-packages", "--out-dir", folder], cwd=ROOT, check=True)
    return {name: next(folder.glob(f"{name.replace('-', '_')}-*.whl")) for name in PACKAGES}


@pytest.fixture
def run(tmp_path):
    """Runs a command in a new environment's folder, and gives its output."""
    folder = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"VIRTUAL_ENV": str(folder), "TQ_CACHE_DIR": str(tmp_path / "profiles")}
    environment["PATH"] = os.pathsep.join([str(folder / "bin"), environment["PATH"]])
    yield lambda *command, **extra: subprocess.check_output(
        command, cwd=tmp_path, env=environment | extra, text=True
    )
    shutil.rmtree(folder)


def installed(run):
    """The names in the environment. None of ours may have come from an index."""
    origins = json.loads(run("python", "-c", ORIGINS))
    assert all("file://" in origins[name] for name in origins.keys() & PACKAGES)
    return origins.keys()


@pytest.mark.parametrize("name", PACKAGES)
def test_contents(wheels, name):
    with zipfile.ZipFile(wheels[name]) as wheel:
        files = set(wheel.namelist())
        (info,) = {file.split("/")[0] for file in files if ".dist-info/" in file}
        metadata = message_from_bytes(wheel.read(f"{info}/METADATA"))
        assert wheel.read(f"{info}/licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
    source = ROOT / "packages" / name / "src"
    data = {str(p.relative_to(source)) for p in source.rglob("*.*") if "__pycache__" not in p.parts}
    assert {f"{name.replace('-', '_')}/py.typed", *data} <= files
    assert name != "tq-cache" or "tq_cache/capture/calibration.txt" in files
    for needed in map(Requirement, metadata.get_all("Requires-Dist")):
        assert not needed.url, "an index refuses direct references"
        if needed.name in PACKAGES:
            assert {clause.operator for clause in needed.specifier} == {">=", "<"}
            assert wheels[needed.name].name.split("-")[1] in needed.specifier


def test_pip_installs_the_wheels_and_tq_runs_without_vllm(wheels, run):
    chosen = [wheel for name, wheel in wheels.items() if name != "tq-vllm"]
    run("pip", "install", "--no-compile", *chosen)
    assert not {"vllm", "lm-eval", "lm_eval"} & installed(run)
    assert "tq4" in run("tq", "compare", "--tokens=256")
    assert "tq4" in run("tq", "eval", "--task=text", "--length=256", "--scored=32", "--samples=1")
    assert "tq-report.html" in run("tq", "report")


def test_uv_installs_the_plugin_from_git_and_vllm_finds_it(run):
    run("uv", "pip", "install", f"tq-vllm @ git+{ROOT.as_uri()}#subdirectory=packages/tq-vllm")
    assert set(PACKAGES) - installed(run) == {"tq-eval"}
    assert "tq4" in run("python", "-c", DTYPES, TQ_VLLM_CPU="1").split()


def test_tq_core_works_alone(wheels, run):
    run("uv", "pip", "install", wheels["tq-core"])
    run("uv", "pip", "uninstall", "triton")  # PyTorch brings it, for its own compiler.
    assert not {"triton", "numba", "transformers", "vllm", "tq-kernels"} & installed(run)
    manual = (ROOT / "docs/tq-core.md").read_text(encoding="utf-8")
    run("python", "-c", manual.split("```python")[1].split("```")[0])
