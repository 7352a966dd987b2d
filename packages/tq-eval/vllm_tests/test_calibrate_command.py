import pytest
from typer.testing import CliRunner
from vllm.distributed import cleanup_dist_env_and_memory

from tq_eval.cli import app


def test_tq_calibrate_prepares_a_profile_for_a_read_only_host(engine, tiny, tmp_path, monkeypatch):
    path, arguments = tmp_path / "profile.safetensors", {"max_model_len": 700, "dtype": "float16"}
    flags = (
        "--max-model-len 700 --dtype float16 --skip-tokenizer-init --port 9 --kv-cache-dtype tq3"
    )
    flags += " --kv-cache-memory-bytes 8M --gpu-memory-utilization 0.2"
    result = CliRunner().invoke(app, ["calibrate", tiny, "-o", str(path), "--", *flags.split()])
    assert result.exit_code == 0, (result.output, result.exception)
    cleanup_dist_env_and_memory()
    monkeypatch.setattr(
        "tq_vllm.capture.calibration.cached_profile", lambda *_: pytest.fail("calibrated")
    )
    with engine(tiny, {"profile": str(path)}, **arguments) as llm:
        assert llm.llm_engine.vllm_config.cache_config.cache_dtype == "tq4"
