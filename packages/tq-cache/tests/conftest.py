import os

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

DEVICE = "cuda" if os.environ.get("TQ_TEST_GPU") == "1" else "cpu"


@pytest.fixture(autouse=True)
def profiles(tmp_path, monkeypatch):
    """Each test has its own folder of cached profiles."""
    monkeypatch.setenv("TQ_CACHE_DIR", str(tmp_path / "profiles"))
    return tmp_path / "profiles"


@pytest.fixture
def make_model():
    """Tiny random models, with weights large enough for attention to matter."""

    def make(kind="llama", seed=0, dtype=torch.float32, **settings):
        defaults = {
            "vocab_size": 256,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "max_position_embeddings": 2048,
            "initializer_range": 0.1,
            "pad_token_id": 0,
            "bos_token_id": None,
            "eos_token_id": None,
        }
        given = {name: x for name, x in (defaults | settings).items() if x is not ...}
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **given), dtype=dtype)
        return model.to(DEVICE).eval().requires_grad_(False)

    return make


@pytest.fixture
def model(make_model):
    return make_model()


@pytest.fixture
def ids():
    return torch.randint(1, 256, (3, 400), generator=torch.Generator().manual_seed(0)).to(DEVICE)
