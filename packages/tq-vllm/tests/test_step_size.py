"""The profile does not depend on `max_num_batched_tokens`."""

import pytest
import torch
from driving import scheduler, tokens
from families import FAMILIES
from safetensors.torch import load_file
from vllm import SamplingParams

STEP_TOKENS = 128


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("learned-sinks", {}),
        ("convolution", {}),
        ("sliding", {"enable_lora": True, "dtype": "float16"}),
    ],
    ids=["experts", "hybrid", "lora"],
)
def test_short_steps_give_the_same_profile(
    engine, save_model, tmp_path, monkeypatch, family, arguments
):
    kind, settings = FAMILIES[family]
    folder, profiles = save_model(kind, **settings), []
    for step_tokens in 2048, STEP_TOKENS:
        monkeypatch.setenv("TQ_CACHE_DIR", str(tmp_path / str(step_tokens)))
        with engine(folder, max_num_batched_tokens=step_tokens, **arguments) as llm:
            llm.llm_engine.add_request("0", {"prompt_token_ids": tokens(300, 0)}, SamplingParams())
            first_step = scheduler(llm).schedule().total_num_scheduled_tokens
        (path,) = (tmp_path / str(step_tokens)).glob("*.safetensors")
        profiles.append(load_file(path))
    assert first_step == STEP_TOKENS
    torch.testing.assert_close(*profiles)
