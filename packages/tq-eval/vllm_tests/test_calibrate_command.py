import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner
from vllm.distributed import cleanup_dist_env_and_memory

from tq_cache import Profile
from tq_cache.capture.text import CalibrationText, own_text_digest
from tq_eval.cli import app


def test_tq_calibrate_prepares_a_profile_for_a_read_only_host(
    engine, save_model, tmp_path, monkeypatch
):
    tiny, text = save_model(), "A sample of the user's own = {inputs}.\n" * 20
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tiny)
    (tmp_path / "own.txt").write_text(text, encoding="utf-8")
    path, arguments = tmp_path / "profile.safetensors", {"max_model_len": 700, "dtype": "float16"}
    flags = "--max-model-len 700 --dtype float16 --port 9 --kv-cache-dtype tq3"
    flags += " --kv-cache-memory-bytes 8M --gpu-memory-utilization 0.2"
    result = CliRunner().invoke(
        app,
        [
            "calibrate",
            tiny,
            "-o",
            str(path),
            f"--text={tmp_path / 'own.txt'}",
            "--",
            *flags.split(),
        ],
    )
    assert result.exit_code == 0, (result.output, result.exception)
    assert own_text_digest(Profile.load(path).identity) == CalibrationText.of(text).own_digest
    cleanup_dist_env_and_memory()
    monkeypatch.setattr(
        "tq_vllm.capture.calibration.cached_profile", lambda *_: pytest.fail("calibrated")
    )
    with engine(tiny, {"profile": str(path)}, **arguments) as llm:
        assert llm.llm_engine.vllm_config.cache_config.cache_dtype == "tq4"
