"""A package's tests import only that package and those below it."""

import ast
from pathlib import Path

import pytest

PACKAGES = Path(__file__).parents[1] / "packages"
BOTTOM_UP = ["tq_core", "tq_kernels", "tq_cache", "tq_vllm", "tq_eval"]


def imported_packages(source):
    modules = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.append(node.module)
    return {module.partition(".")[0] for module in modules}


def test_both_forms_of_import_are_found_at_any_depth():
    source = "import tq_cache.hf\ndef test():\n    from tq_eval.cli import app"
    assert imported_packages(source) == {"tq_cache", "tq_eval"}


@pytest.mark.parametrize("folder", sorted(PACKAGES.glob("tq-*")), ids=lambda folder: folder.name)
def test_no_test_imports_a_package_above_its_own(folder):
    above = set(BOTTOM_UP[BOTTOM_UP.index(folder.name.replace("-", "_")) + 1 :])
    paths = list(folder.glob("*tests/**/*.py"))
    assert paths
    for path in paths:
        assert not above & imported_packages(path.read_text("utf-8")), path
