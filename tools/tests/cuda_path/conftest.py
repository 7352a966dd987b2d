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


@pytest.fixture(autouse=True)
def nothing_tries_to_leave_loopback():
    refused = loopback.refused
    yield
    assert refused == []


@pytest.fixture(scope="session", autouse=True)
def short_calibration_passes():
    """A hybrid's warm-up is as long as a calibration pass, and emulation is slow."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tq_cache.capture.sample.PASSAGE_TOKENS", 96)
        yield


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    """A context manager for a tiny bfloat16 model's engine, and its float32 reference."""
    import torch
    from families import save_checkpoint
    from scenarios import default_engine
    from transformers import AutoModelForCausalLM

    @contextlib.contextmanager
    def start(kind, settings, edit_checkpoint=None, **arguments):
        folder = save_checkpoint(tmp_path_factory.mktemp(kind), kind, dtype="bfloat16", **settings)
        reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        if edit_checkpoint:
            edit_checkpoint(folder)
        # Start-up runs the largest steps that these limits allow, and emulation is slow.
        limits = {"max_num_seqs": 4, "max_num_batched_tokens": 192}
        with default_engine(folder, **limits | arguments) as llm:
            yield llm, reference

    return start
