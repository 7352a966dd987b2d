"""These tests run vLLM's engine in this process, with the fixtures of the plugin's own tests."""

import importlib.util
import sys
from pathlib import Path

import pytest

PLUGIN_TESTS = Path(__file__).parents[2] / "tq-vllm/tests"
sys.path.append(str(PLUGIN_TESTS))
spec = importlib.util.spec_from_file_location("plugin_fixtures", PLUGIN_TESTS / "conftest.py")
plugin_fixtures = importlib.util.module_from_spec(spec)
spec.loader.exec_module(plugin_fixtures)

engine = plugin_fixtures.engine
quick_starts = plugin_fixtures.quick_starts
save_model = plugin_fixtures.save_model
tiny = plugin_fixtures.tiny


@pytest.fixture(autouse=True)
def profiles(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TQ_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "tq-profiles"))
