"""`reload_weights` calibrates again, and nothing computed with the old weights is served."""

import contextlib
import os
from pathlib import Path

import pytest
import torch
from driving import (
    QUANTIZATION,
    assert_no_leak,
    distance,
    distributions,
    engine_core,
    generate,
    greedy,
    tokens,
)
from families import FAMILIES
from safetensors.torch import load_file
from scenarios import finish_requests
from transformers import AutoModelForCausalLM
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu_worker import Worker

from tq_cache import PRESETS
from tq_cache.store.codecs import fit_codecs

PROMPT = tokens(330, 0)


def retrained(save_model, kind="llama", adjust=None, **settings):
    """Other weights, in which the first layer's keys matter little and would get fewer bits."""

    def retrain(model):
        if adjust:
            adjust(model)
        for name, weight in model.named_parameters():
            weight += 0.05 * torch.randn_like(weight)
            if name.endswith("sinks"):
                weight -= 3
            if name.endswith("layers.0.self_attn.q_proj.weight"):
                weight *= 0.01

    return save_model(kind, adjust=retrain, **settings)


def reload(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})


def worker(llm):
    return engine_core(llm).model_executor.driver_worker.worker


def layout_and_addresses(llm):
    return [
        (codec.segments, codec.mean.data_ptr(), codec.synthesis.data_ptr())
        for layer in worker(llm)._codecs.values()
        for codec in (layer.keys, layer.values)
    ]


@contextlib.contextmanager
def trainer_settings():
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.bfloat16)
        stack.enter_context(torch.autocast("cuda" if torch.cuda.is_available() else "cpu"))
        stack.enter_context(torch.device("meta"))
        yield


@pytest.mark.parametrize("family", ["mla", "learned-sinks", "convolution"])
def test_a_reloaded_engine_computes_what_a_new_one_does(engine, save_model, monkeypatch, family):
    kind, settings = FAMILIES[family]
    old, new = save_model(kind, **settings), retrained(save_model, kind, **settings)
    with engine(new) as llm:
        (expected,) = generate(llm, [PROMPT], steps=2)
    with engine(old) as llm, contextlib.ExitStack() as stack:
        generate(llm, [PROMPT], steps=1)
        usual = Worker.reload_weights

        def reload_then_change_settings(*args, **kwargs):
            # vLLM's own loading is not ours to shield, so the settings change after it.
            usual(*args, **kwargs)
            stack.enter_context(trainer_settings())

        monkeypatch.setattr(Worker, "reload_weights", reload_then_change_settings)
        reload(llm, new)
        stack.close()
        (found,) = generate(llm, [PROMPT], steps=2)
    assert found.num_cached_tokens == 0
    torch.testing.assert_close(distributions(found), distributions(expected), atol=2e-3, rtol=0)


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def new(cls, save_model):
        folder = retrained(save_model)
        return folder, AutoModelForCausalLM.from_pretrained(folder)

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, engine, tiny):
        offloading = {"kv_offloading_size": 0.01, "enable_prefix_caching": True}
        with engine(tiny, kv_cache_dtype="tq3.5", **offloading) as llm:
            yield llm

    @pytest.fixture(autouse=True)
    def old_weights(self, llm, tiny):
        reload(llm, tiny)

    def test_layouts_and_addresses_stay_and_no_file_is_left(self, llm, new):
        profiles = Path(os.environ["TQ_CACHE_DIR"])
        before = layout_and_addresses(llm), sorted(profiles.iterdir())
        reload(llm, new[0])
        assert (layout_and_addresses(llm), sorted(profiles.iterdir())) == before
        # A new engine would have given the layers other bits.
        unconstrained = fit_codecs(worker(llm)._profile, PRESETS["tq3.5"])
        assert any(unconstrained[n].layout != own.layout for n, own in worker(llm)._codecs.items())

    def test_a_reload_from_a_callable_clears_local_and_offloaded_pages(self, llm, new):
        folder, reference = new
        generate(llm, [PROMPT], steps=2)
        llm.collective_rpc(lambda worker: worker.reload_weights(weights_path=folder))
        first, second = (generate(llm, [PROMPT], steps=2)[0] for _ in range(2))
        assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 256)
        assert max(distance(first, reference), distance(second, reference)) < QUANTIZATION

    def test_an_empty_reload_follows_weights_that_were_written_directly(self, llm, new):
        folder, reference = new
        generate(llm, [PROMPT], steps=2)
        weights = load_file(f"{folder}/model.safetensors").items()
        llm.apply_model(lambda model: model.load_weights(weights))
        before = worker(llm)._profile
        nothing = {"weights_iterator": [], "is_checkpoint_format": False}
        llm.collective_rpc("reload_weights", kwargs=nothing)
        assert worker(llm)._profile.identity != before.identity
        assert distance(generate(llm, [PROMPT], steps=2)[0], reference) < QUANTIZATION

    def test_a_running_request_computes_its_history_again(self, llm, new):
        folder, reference = new
        llm.llm_engine.add_request("running", {"prompt_token_ids": PROMPT}, greedy(4))
        while not llm.llm_engine.step():
            pass
        reload(llm, folder)
        (request,) = finish_requests(llm)
        (output,) = request.outputs
        request.prompt_token_ids = [*PROMPT, *output.token_ids[:-1]]
        output.token_ids, output.logprobs = output.token_ids[-1:], output.logprobs[-1:]
        assert distance(request, reference) < QUANTIZATION
        assert_no_leak(llm)

    @pytest.mark.parametrize("stage", ["loading", "find_profile", "refit_in_place"])
    def test_no_step_runs_between_a_failed_reload_and_a_good_one(self, llm, new, stage):
        folder, reference = new

        def fail(*_):
            raise OSError("half way")

        def weights():
            items = list(load_file(f"{folder}/model.safetensors").items())
            if stage == "loading":
                yield from items[: len(items) // 2]
                fail()
            yield from items

        generate(llm, [PROMPT], steps=1)
        with pytest.MonkeyPatch.context() as patch:
            if stage != "loading":
                patch.setattr(f"tq_vllm.worker.{stage}", fail)
            with pytest.raises(OSError, match="half way"):
                llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights()})
        step = SchedulerOutput.make_empty()
        step.total_num_scheduled_tokens = 1
        with pytest.raises(RuntimeError, match="reload_weights did not finish"):
            worker(llm).execute_model(step)
        reload(llm, folder)
        (request,) = generate(llm, [PROMPT], steps=2)
        assert request.num_cached_tokens == 0
        assert distance(request, reference) < QUANTIZATION
