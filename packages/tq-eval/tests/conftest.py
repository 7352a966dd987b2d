import os

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast
from typer.testing import CliRunner

from tq_eval.cli import app
from tq_eval.cli.options import DEFAULT_MODEL
from tq_eval.results.file import ScoredSample, read_results


@pytest.fixture(autouse=True)
def profiles(tmp_path_factory, monkeypatch):
    """Parallel workers share one folder, so that the real model is calibrated once."""
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    monkeypatch.setenv("TQ_CACHE_DIR", str(folder / "profiles"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random model with a byte-level tokenizer, in a folder whose name looks like markup."""
    folder = tmp_path_factory.mktemp("model") / "[bold]m"
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return save_model(folder, vocab_size=256)


@pytest.fixture(scope="session")
def chatty(tmp_path_factory):
    """A random model with a real tokenizer and chat template."""
    folder, tokenizer = (
        tmp_path_factory.mktemp("chatty"),
        AutoTokenizer.from_pretrained(DEFAULT_MODEL),
    )
    tokenizer.save_pretrained(folder)
    return save_model(folder, vocab_size=len(tokenizer), hidden_size=16, num_hidden_layers=1)


def save_model(folder, **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64, "num_hidden_layers": 2}
    config = LlamaConfig(num_attention_heads=2, initializer_range=0.1, **sizes | settings)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def tq(tmp_path, monkeypatch):
    """Runs the command in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner(env={"COLUMNS": "200"}).invoke(
        app, list(map(str, arguments))
    )


@pytest.fixture
def evaluate(tq, tiny, tmp_path):
    """A `tq eval` that must succeed. Gives all the samples in its file."""

    def run(*arguments, model=tiny, output="results.jsonl"):
        result = tq("eval", "--model", model, "--output", output, *arguments)
        assert result.exit_code == 0, (result.output, result.exception)
        return read_results(tmp_path / output).of(ScoredSample)

    return run


@pytest.fixture
def refusal(tq):
    """The message of a command that must fail without a traceback."""

    def run(*arguments):
        result = tq(*arguments)
        assert isinstance(result.exception, SystemExit), (result.output, result.exception)
        return " ".join(result.stderr.split())

    return run
