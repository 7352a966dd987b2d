import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from typer.testing import CliRunner

from tq_eval.cli import app


@pytest.fixture(autouse=True)
def profiles(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TQ_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "profiles"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random model with a byte-level tokenizer, in a folder whose name looks like markup."""
    folder = tmp_path_factory.mktemp("model") / "[bold]m"
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64, "vocab_size": 256}
    config = LlamaConfig(num_hidden_layers=2, num_attention_heads=2, initializer_range=0.1, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def tq():
    return lambda *arguments: CliRunner(env={"COLUMNS": "200"}).invoke(
        app, list(map(str, arguments))
    )
