"""A Llama through vLLM's CUDA worker and the compiled kernels, against transformers."""

from unittest import mock

import pytest
import scenarios
from driving import greedy, tokens

import tq_kernels
from cuda_path.pages import running_pages
from tq_cache.score import prefill_cost


class TestDefaults:
    @pytest.fixture(scope="class")
    @classmethod
    def started(cls, engine):
        with engine("llama", {}) as started:
            yield started

    @pytest.fixture
    def llm(self, started):
        with scenarios.poisoned_cache(started[0]):
            yield started[0]

    @pytest.fixture
    def reference(self, started):
        return started[1]

    def test_the_engine_has_the_defaults_of_a_gpu(self, llm):
        scenarios.assert_cuda_defaults(llm)

    def test_the_poison_outlasts_the_allocation_of_a_page(self, llm):
        llm.llm_engine.add_request("short", {"prompt_token_ids": tokens(3, seed=0)}, greedy(3))
        llm.llm_engine.step()
        shares = [(pool[blocks] == 0xFF).float().mean() for pool, blocks in running_pages(llm)]
        scenarios.finish_requests(llm)
        assert min(shares) > 0.9

    def test_a_chunked_prompt_and_a_prefix_hit(self, llm, reference):
        scenarios.check_chunked_prompt_and_prefix_hit(llm, reference)

    def test_the_same_with_flash_attention_on_decoded_history(self, llm, reference, monkeypatch):
        # On so small a model, the cost model would always attend to the codes.
        monkeypatch.setattr(prefill_cost, "engine_microseconds", lambda *_: 0)
        with mock.patch.object(tq_kernels, "read", wraps=tq_kernels.read) as read:
            scenarios.check_chunked_prompt_and_prefix_hit(llm, reference)
        assert read.called

    def test_mixed_batches(self, llm, reference):
        scenarios.check_mixed_batches(llm, reference)

    def test_hits_on_a_block_that_a_decode_completes_in_the_same_step(self, llm, reference):
        # A hit leaves at least a window of tokens.
        scenarios.check_hit_on_block_completed_in_same_step(llm, reference, tokens_left=(32, 130))

    def test_ruined_pages_are_noticed_in_a_replay(self, llm, reference):
        scenarios.check_that_replays_read_the_pages(llm, reference)


def test_with_a_window_of_one_a_single_token_reads_what_the_same_step_wrote(engine):
    """This engine also starts the other way: it measures its graphs on a cache that it discards."""
    arguments = {
        "additional_config": {"turboquant": {"window": 1}},
        "enable_extensible_kv_cache": False,
        "gpu_memory_utilization": 0.05,
    }
    with engine("llama", {}, **arguments) as (llm, reference), scenarios.poisoned_cache(llm):
        scenarios.check_hit_on_block_completed_in_same_step(llm, reference, tokens_left=(1,))
        scenarios.check_hit_on_block_completed_in_same_step(llm, reference, tokens_left=(1, 3))
