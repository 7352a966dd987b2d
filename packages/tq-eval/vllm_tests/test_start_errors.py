"""Which errors at start-up the `tq` command shows as the user's."""

import math

import pytest

from tq_eval.errors import UserError, starting_vllm


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"turboquant": {"windows": 1}}, "unknown option 'windows'"),
        ({"max_model_len": 64}, "would save nothing"),
        ({"max_model_len": 1 << 20}, "greater than the derived max_model_len"),
        ({"no_such_flag": 1}, "no_such_flag"),
    ],
)
def test_refusals_by_the_plugin_and_by_vllm_are_the_users(engine, tiny, arguments, cause):
    with pytest.raises(UserError, match=cause), starting_vllm(), engine(tiny, **arguments):
        pass


@pytest.mark.parametrize("function", ["checks.prefill_engine", "worker.find_layers"])
def test_a_bug_in_the_plugin_keeps_its_traceback(engine, tiny, monkeypatch, function):
    monkeypatch.setattr(f"tq_vllm.{function}", lambda config: math.sqrt(-1))
    with (
        pytest.raises(ValueError, match=r"domain|nonnegative") as raised,
        starting_vllm(),
        engine(tiny),
    ):
        pass
    assert not isinstance(raised.value, UserError)
