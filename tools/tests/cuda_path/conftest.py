"""The harness takes over the whole process, so these tests need a pytest run of their own."""

import contextlib
import sys
from pathlib import Path

import pytest

import cuda_path
from cuda_path import loopback

# The models and the traffic are shared with the plugin's own tests.
sys.path.append(str(Path(__file__).parents[3] / "packages/tq-vllm/tests"))
pytest.register_assert_rewrite("driving", "scenarios")
cuda_path.install()


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """Every run calibrates anew, and leaves nothing where a real engine would look."""
    with pytest.MonkeyPatch.context() as patch:
        for name in "TQ_CACHE_DIR", "VLLM_CACHE_ROOT":
            patch.setenv(name, str(tmp_path_factory.mktemp(name.lower())))
        yield


@pytest.fixture(autouse=True)
def nothing_tries_to_leave_loopback():
    yield
    assert loopback.refused == []


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    """A context manager for a tiny bfloat16 model's engine, and its float32 reference."""
    import torch
    from families import save_checkpoint
    from scenarios import default_engine
    from transformers import AutoModelForCausalLM

    @contextlib.contextmanager
    def start(kind, settings, **arguments):
        folder = save_checkpoint(tmp_path_factory.mktemp(kind), kind, dtype="bfloat16", **settings)
        reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        # Start-up runs the largest steps that these limits allow, and emulation is slow.
        limits = {"max_num_seqs": 4, "max_num_batched_tokens": 192}
        with default_engine(folder, **limits | arguments) as llm:
            yield llm, reference

    return start
