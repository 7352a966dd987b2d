"""Rehearses on the CPU the command that runs these tests on a GPU machine."""

import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def run_tests(*arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if "TQ_TEST" not in name}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, env=inherited | variables, capture_output=True, text=True)


def test_with_only_a_cpu_the_gpu_tests_fail_and_say_why():
    result = run_tests(HERE / "test_layout.py", TQ_TEST_GPU="1", CUDA_VISIBLE_DEVICES="")
    assert result.returncode != 0
    assert "PyTorch sees none" in result.stderr


def test_results_on_the_cpu_are_written_as_they_come_and_survive_a_crash(tmp_path):
    (tmp_path / "conftest.py").write_text((HERE / "conftest.py").read_text())
    (tmp_path / "test_three.py").write_text(
        "import os\ndef test_a(): assert 1 == 2\ndef test_b(): pass\ndef test_c(): os._exit(9)\n"
    )
    assert run_tests(tmp_path, TQ_TEST_JSON=str(tmp_path / "out.json")).returncode == 9
    failed, passed = json.loads((tmp_path / "out.json").read_text())
    assert (failed["outcome"], passed["outcome"]) == ("failed", "passed")
    assert "assert 1 == 2" in failed["error"]
