import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tq_cache.layer import LayerShape
from tq_cache.score.prefill_cost import (
    codes_microseconds,
    engine_microseconds,
    first_for_engine,
)

LLAMA = LayerShape(32, 8, 128, 128)
DEEPSEEK = LayerShape(16, 1, 576, 512, expanded_dims=(192, 128))


@pytest.mark.parametrize(
    ("shape", "old", "new", "on_engine"),
    [
        (LLAMA, 0, 40, True),
        (LLAMA, 32768, 128, False),
        (LLAMA, 32768, 2048, True),
        (LLAMA, 64, 300, False),
        (LLAMA._replace(num_kv_heads=32), 32768, 1024, False),
        (DEEPSEEK, 32768, 8, False),
        (DEEPSEEK, 32768, 128, True),
    ],
)
def test_the_choice_follows_the_history_and_the_layer(shape, old, new, on_engine):
    assert first_for_engine(shape, [old], [new]) == (0 if on_engine else 1)


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 20_000), st.integers(2, 2000)), max_size=6))
def test_no_other_cut_is_cheaper(chunks):
    def cost(cut):
        on_codes = (codes_microseconds(LLAMA, *chunk) for chunk in chunks[:cut])
        on_engine = (engine_microseconds(LLAMA, *chunk) for chunk in chunks[cut:])
        return sum(itertools.chain(on_codes, on_engine))

    chosen = first_for_engine(LLAMA, [old for old, _ in chunks], [new for _, new in chunks])
    assert cost(chosen) == pytest.approx(min(map(cost, range(len(chunks) + 1))))
