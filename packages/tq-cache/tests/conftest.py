import pytest
import torch
from driving import DEVICE
from families import FAMILIES, TINY
from transformers import AutoConfig, AutoModelForCausalLM


@pytest.fixture(autouse=True)
def profiles(tmp_path, monkeypatch):
    """Each test has its own folder of cached profiles."""
    monkeypatch.setenv("TQ_CACHE_DIR", str(tmp_path / "profiles"))
    return tmp_path / "profiles"


@pytest.fixture
def make_model():
    """Tiny random models, with weights large enough for attention to matter."""

    def make(kind="llama", seed=0, dtype=torch.float32, **settings):
        given = {name: x for name, x in (TINY | settings).items() if x is not ...}
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **given), dtype=dtype)
        return model.to(DEVICE).eval().requires_grad_(False)

    return make


@pytest.fixture
def make_family(make_model):
    """Attention is eager, since only that applies every model's soft cap and learned sinks."""

    def make(kind, **settings):
        common = {"max_position_embeddings": 512, "attn_implementation": "eager"}
        model = make_model(kind, **common | FAMILIES[kind] | settings)
        for name, weight in model.named_parameters():
            if name.endswith(".sinks"):
                weight.copy_(torch.linspace(2, 7, len(weight)))
            if name.endswith(".k_norm.weight") and "num_kv_shared_layers" in FAMILIES[kind]:
                # These Gemmas leave the scaling of scores to this weight.
                weight.fill_(len(weight) ** -0.5)
        return model

    return make


@pytest.fixture
def model(make_model):
    return make_model()


@pytest.fixture
def ids():
    return torch.randint(1, 256, (3, 400), generator=torch.Generator().manual_seed(0)).to(DEVICE)
