from hypothesis import given, settings
from hypothesis import strategies as st

from tq_cache.store.block_pool import LayerKind, block_tokens, plan_pool

KINDS = st.builds(
    LayerKind, st.lists(st.integers(1, 1000), min_size=1, max_size=12), st.integers(1, 500)
)


@settings(derandomize=True, deadline=None)
@given(st.lists(KINDS, min_size=1, max_size=4))
def test_every_group_fits_a_block_and_the_plan_beats_one_group_for_each_kind(kinds):
    pool = plan_pool(kinds)
    dealt = list(zip(kinds, pool.groups, strict=True))
    assert all(sum(k.layer_bytes[i::n]) <= pool.block_bytes for k, n in dealt for i in range(n))
    assert pool.request_bytes == pool.block_bytes * sum(k.blocks * n for k, n in dealt)
    undealt = max(sum(k.layer_bytes) for k in kinds) * sum(k.blocks for k in kinds)
    assert pool.request_bytes <= undealt


def test_a_few_long_layers_are_not_padded_to_many_short_ones():
    pool = plan_pool([LayerKind([10] * 4, 1000), LayerKind([10] * 20, 10)])
    assert (pool.block_bytes, pool.groups) == (40, (1, 5))


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 10**5), st.integers(0, 10**8))
def test_a_block_of_pages_is_about_as_large_as_a_recurrent_state(token_bytes, state_bytes):
    tokens = block_tokens(token_bytes, state_bytes)
    assert tokens % 64 == 0
    assert tokens * token_bytes >= 0.969 * state_bytes >= (tokens - 64) * token_bytes * 0.99
