import weakref

import pytest
import torch
from driving import DEVICE
from hypothesis import given, settings
from hypothesis import strategies as st

from tq_cache import PRESETS, Preset
from tq_cache.store.codecs import LayerCodecs
from tq_cache.store.sequences import ROLLBACK_TOKENS, SequenceStore
from tq_core import Segment, Statistics, fit_codec
from tq_kernels import Scoring, reference
from tq_kernels.cpu import memory, threads

DIM, SCALE, SLIDING = 32, 0.3, 150
_EYE = torch.eye(DIM)[None]
_CODEC = fit_codec(Statistics(torch.zeros(1, DIM), _EYE, _EYE), [Segment(DIM, 4)]).to(DEVICE)
CODECS = {0: LayerCodecs(_CODEC, _CODEC)}


@pytest.fixture(autouse=True)
def unused_memory_is_nan():
    """In this mode `empty` gives NaN, and bytes of 255, which are NaN as scales."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def tokens(count, seed=0):
    """Queries, keys and values."""
    return torch.randn(3, count, 1, DIM, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def step(store, counts, inputs, keep_past=False):
    store.begin(counts, keep_past)
    output = store.attend(0, *inputs, SCALE)
    store.commit()
    return output


@pytest.mark.parametrize("sliding_window", [None, SLIDING])
def test_chunks_of_any_size_leave_the_same_tokens(sliding_window):
    history, outputs = tokens(600), []
    for chunk in 1, 7, 33, 512:
        store = SequenceStore(CODECS, PRESETS["tq4"], sliding_window)
        for part in history.split(chunk, 1):
            step(store, [part.shape[1]], part)
        outputs.append(step(store, [8], tokens(8, seed=1)))
    for output in outputs[1:]:
        torch.testing.assert_close(output, outputs[0])


def test_every_length_past_the_window_and_two_pages_is_near_exact():
    store, inputs = SequenceStore(CODECS, PRESETS["tq4"]), tokens(135)
    found = torch.cat([step(store, [1], part) for part in inputs.split(1, 1)])[:, 0]
    exact = torch.nn.functional.scaled_dot_product_attention(
        *inputs[:, :, 0], is_causal=True, scale=SCALE
    )
    errors = (found - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors[:36].max() < 1e-5 < errors[40:].min()
    assert errors.max() < 0.4


_MOVE = st.tuples(st.integers(0, 330), st.integers(0, 9), st.integers(0, 200), st.booleans())


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(_MOVE, min_size=3, max_size=8))
def test_wrapping_pages_equal_pages_that_keep_everything(moves):
    """With no exact window, so that what is read depends on the pages alone."""
    preset = Preset("bare", 4, window=1)
    wrapping, whole = SequenceStore(CODECS, preset, SLIDING), SequenceStore(CODECS, preset)
    for seed, (first, second, cropped, keep_past) in enumerate(moves):
        counts = [first if seed % 3 else first % 9, second + 1]
        inputs = tokens(sum(counts), seed)
        whole.begin(counts)
        expected, cache = torch.empty_like(inputs[0]), whole._with_room(0, inputs[1])
        batch = whole._batch(expected.device, counts)
        reference.attend(*inputs, cache, batch, Scoring(SCALE, SLIDING), expected)
        whole.write(0, *inputs[1:])
        whole.commit()
        found = step(wrapping, counts, inputs, keep_past)
        # The kernels round queries and weights, which the reference does not.
        torch.testing.assert_close(found, expected, atol=0.04, rtol=0)
        sure = counts if keep_past else [min(ROLLBACK_TOKENS, count) for count in counts]
        assert wrapping.can_crop(sure)
        lost = [min(cropped, count) for count in counts]
        for store in (wrapping, whole) if wrapping.can_crop(lost) else ():
            store.crop(lost)
            store.select([1, 0])
        assert len(wrapping.layers[0].pages) <= 2 * 4


def test_several_readers_of_one_cache_see_the_same_history():
    store = SequenceStore(CODECS, PRESETS["tq4"], SLIDING)
    for seed, count in enumerate([300, 1, 50, 300, 1]):
        inputs = tokens(count, seed)
        store.begin([count])
        first = store.attend(0, *inputs, SCALE, write=False)
        torch.testing.assert_close(store.attend(0, *inputs, SCALE), first)
        store.commit()


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_the_cpu_kernels_scratch_is_alive_while_they_run_under_a_compiled_caller(monkeypatch):
    """Compiled code frees a tensor at its last use, though a kernel may still have its address."""
    allocate, launch, scratches, launches = memory.empty, threads._parallel, [], []

    @torch.compiler.disable
    def watched_allocate(floats):
        scratches.append(weakref.ref(scratch := allocate(floats)))
        return scratch

    @torch.compiler.disable
    def watched_launch(*arguments):
        assert scratches[-1]() is not None
        launches.append(launch(*arguments))

    inputs = tokens(300).cpu()
    expected = step(SequenceStore(CODECS, PRESETS["tq4"]), [300], inputs)
    monkeypatch.setattr(memory, "empty", watched_allocate)
    monkeypatch.setattr(threads, "_parallel", watched_launch)
    torch.compiler.reset()
    found = torch.compile(step, backend="eager")(
        SequenceStore(CODECS, PRESETS["tq4"]), [300], inputs
    )
    assert launches
    assert torch.equal(found, expected)
