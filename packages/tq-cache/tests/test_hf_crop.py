"""After a long crop the next tokens must not find their nearest neighbours only in the pages."""

import copy

import pytest
import torch
from driving import error, feed, using

from tq_cache.hf import TurboQuantCache


def window_keys(cache, layer):
    """Each row's last 32 keys, as the next query would see them."""
    (store,) = copy.deepcopy(cache)._contents.stores.values()
    store.begin([1] * len(store.lengths))
    return torch.cat([store.read(layer, s, n - 32, n)[0] for s, n in enumerate(store.lengths)])


def cropped_and_untouched(model, ids, cropped, mask=None, recording=False, **options):
    """Two caches of the first 200 columns. One has been fed more, and cropped."""
    cache = TurboQuantCache(model, **options)
    feed(model, cache, ids[:, :200], mask=mask)
    untouched = copy.deepcopy(cache)
    if recording:
        cache.activate_past_recording()
    feed(model, cache, ids[:, 200 : 200 + cropped], 7, mask)
    cache.crop(-cropped)
    return cache, untouched


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings"), [("qwen3", {}), ("deepseek_v3", {}), ("mistral", {"sliding_window": 400})]
)
def test_a_lost_window_is_recomputed(make_family, ids, kind, settings, padded):
    model, mask = make_family(kind, **settings), torch.ones_like(ids) if padded else None
    if padded:
        mask[0, :150], mask[1, 170:195] = 0, 0
    cache, untouched = cropped_and_untouched(model, ids, 100, mask, preset="tq3")
    from_pages = copy.deepcopy(cache)
    from_pages._contents.was_cropped = False
    for each in untouched, cache, from_pages:
        feed(model, each, ids[:, 200:201], mask=mask)
    assert cache.get_seq_length() == 201
    # The first layer's keys depend on nothing but the tokens and their positions.
    assert error(window_keys(cache, 0), window_keys(untouched, 0)) < 1e-5
    expected = window_keys(untouched, 1)
    assert error(window_keys(cache, 1), expected) < 0.7 * error(
        window_keys(from_pages, 1), expected
    )


@pytest.mark.parametrize("kind", ["qwen3", "mistral", "lfm2"])
@pytest.mark.parametrize("cropped", [9, 70, 190])
def test_a_recorded_crop_restores_the_exact_window(make_family, ids, kind, cropped):
    model = make_family(kind)
    cache, untouched = cropped_and_untouched(model, ids, cropped, recording=True)
    onward = ids[:, 200:204]
    assert error(feed(model, cache, onward), feed(model, untouched, onward)) < 1e-5


def test_tokens_that_came_as_embeddings_are_not_recomputed(model, ids):
    cache, embeddings = TurboQuantCache(model), model.get_input_embeddings()(ids).flip(-1)
    feed(model, cache, ids[:, :100])
    model(inputs_embeds=embeddings[:, 100:190], **using(model, cache))
    feed(model, cache, ids[:, 190:300])
    cache.crop(-100)
    whole = model.get_input_embeddings()(ids[:, :201])
    whole[:, 100:190] = embeddings[:, 100:190]
    exact = model(inputs_embeds=whole).logits[:, -1:]
    assert error(feed(model, cache, ids[:, 200:201]), exact) < 0.1
