"""A cache changes nothing for the model's other users, and works in a compiled model."""

import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from driving import decoded, error, feed, using
from transformers import DynamicCache

from tq_cache.hf import TurboQuantCache


@pytest.mark.parametrize("rope_type", ["default", "dynamic"])
def test_the_model_is_left_as_it_was(make_model, ids, rope_type):
    rope = {"rope_type": rope_type, "rope_theta": 1e4, "factor": 4.0}
    model = make_model(rope_parameters=rope, attn_implementation="eager").train()
    before = pickle.dumps(model)
    feed(model, TurboQuantCache(model), ids)
    assert pickle.dumps(model) == before
    assert model(ids, output_attentions=True).attentions[0].shape == (3, 4, 400, 400)


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_del_frees_the_weights_at_once_even_if_a_cache_remains(make_family, ids, kind):
    model = make_family(kind)
    gc.collect()
    gc.disable()
    try:
        feed(model, cache := TurboQuantCache(model), ids)
        weights = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()
    assert cache.get_seq_length() == 400


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_another_thread_uses_the_model_in_the_middle_of_each_of_our_passes(
    make_model, ids, implementation
):
    model, ids = make_model(attn_implementation=implementation).train(), ids[:1, :20]
    expected, own_thread, seen = model(ids).logits, threading.current_thread(), []

    def plain_call():
        return model(ids).logits, model.config._attn_implementation, model.model.layers[0].training

    def pause(*_):
        if threading.current_thread() is own_thread:
            seen.append(pool.submit(plain_call).result(timeout=20))

    with ThreadPoolExecutor(1) as pool, model.model.layers[1].register_forward_pre_hook(pause):
        feed(model, TurboQuantCache(model), ids)
    assert len(seen) == 4, "the survey, two passages and our own call"
    for logits, name, training in seen:
        assert torch.equal(logits, expected)
        assert (name, training) == (implementation, True)


def test_threads_run_at_once_each_with_its_own_cache(model, ids):
    def work(compressed):
        cache = TurboQuantCache(model) if compressed else DynamicCache()
        with_barrier.active = True
        return feed(model, cache, ids[:1, :60], 10)

    def meet(*_):
        if getattr(with_barrier, "active", False):
            barrier.wait(timeout=60)

    kinds, with_barrier, barrier = [False, True] * 2, threading.local(), threading.Barrier(4)
    # These come first, so that no thread waits at the barrier while the kernels are compiled.
    alone = {compressed: work(compressed) for compressed in (False, True)}
    with ThreadPoolExecutor(4) as pool, model.model.layers[1].register_forward_pre_hook(meet):
        found = list(pool.map(work, kinds))
    for logits, compressed in zip(found, kinds, strict=True):
        assert error(logits, alone[compressed]) < 1e-3


def compile_model(model):
    return torch.compile(model, backend="aot_eager")


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend="aot_eager")
    return model


def compile_each_layer(model):
    for layer in model.model.layers:
        layer.compile(backend="aot_eager")
    return model


@pytest.mark.parametrize("compiled", [compile_model, compile_forward, compile_each_layer])
def test_a_compiled_model_gives_the_eager_result(make_model, model, ids, compiled):
    def run(each):
        cache = TurboQuantCache(each)
        parts = ids[:1, :200], ids[:1, 200:201]
        return torch.cat([each(part, **using(model, cache)).logits for part in parts], 1)

    torch.compiler.reset()
    expected, other = run(model), compiled(make_model())
    assert error(run(other), expected) < 1e-4
    assert error(other(ids[:1, :9]).logits, expected[:, :9]) < 1e-4


def test_a_call_without_the_cache_still_compiles_as_one_graph(model, ids):
    TurboQuantCache(model)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(compiled(ids).logits, model(ids).logits)


def test_the_kernels_follow_tensors_that_move_to_shared_memory(model, ids):
    caches = TurboQuantCache(model), TurboQuantCache(model)
    for cache in caches:
        feed(model, cache, ids[:, :100])
    for layer in caches[0]._contents.stores[None].layers.values():
        for tensor in layer.pages, layer.recent, layer.sinks, layer.keys.synthesis:
            tensor.share_memory_()
    assert torch.equal(*(decoded(model, cache, ids[:, 100:200]) for cache in caches))


@pytest.mark.parametrize("reaches_base", [False, True])
def test_a_decoder_class_may_have_its_own_call(model, ids, monkeypatch, reaches_base):
    """As it has once vLLM's transformers backend has run that class in this process."""
    expected = feed(model, TurboQuantCache(model), ids)
    usual = type(model.model).__call__ if reaches_base else torch.nn.Module.__call__
    monkeypatch.setattr(type(model.model), "__call__", lambda *args, **kw: usual(*args, **kw))
    assert torch.equal(feed(model, cache := TurboQuantCache(model), ids), expected)
    assert cache.get_seq_length() == 400
