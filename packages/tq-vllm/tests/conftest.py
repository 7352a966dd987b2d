"""The real engine runs in this process: on the CPU, or with TQ_TEST_GPU=1 on the GPU."""

import contextlib
import gc
import os

import pytest

import tq_vllm

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
if os.environ.get("TQ_TEST_GPU") != "1":
    os.environ["TQ_VLLM_CPU"] = "1"
USER_ENVIRONMENT = dict(os.environ)
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
tq_vllm.cpu_platform()


@pytest.fixture(scope="session", autouse=True)
def user_environment(tmp_path_factory):
    """For child processes: what a user would have set, and nothing that the tests add."""
    os.environ["TQ_CACHE_DIR"] = str(tmp_path_factory.mktemp("profiles"))
    return {**USER_ENVIRONMENT, "TQ_CACHE_DIR": os.environ["TQ_CACHE_DIR"]}


@pytest.fixture(scope="session")
def save_model(tmp_path_factory):
    """Tiny random checkpoints, with weights large enough for attention to matter.

    `adjust` may change the model before it is saved. A setting of `...` removes a default.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    def save(kind="llama", adjust=None, **settings):
        defaults = {
            "vocab_size": 256,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 64,
            "max_position_embeddings": 1024,
            "initializer_range": 0.1,
            "pad_token_id": 0,
        }
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(kind)
        settings = {name: x for name, x in (defaults | settings).items() if x is not ...}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
        if adjust:
            with torch.no_grad():
                adjust(model)
        model.save_pretrained(folder)
        return str(folder)

    return save


@pytest.fixture(scope="session")
def tiny(save_model):
    return save_model()


@pytest.fixture(scope="session")
def reference(tiny):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(tiny)


@pytest.fixture(scope="session", autouse=True)
def quick_starts():
    """vLLM spends ten seconds on a process for each new architecture, and eight on garbage."""
    import natives
    from vllm.model_executor.models import registry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
        if "TQ_VLLM_CPU" in os.environ:
            patch.setattr(
                gc, "collect", lambda generation=1, collect=gc.collect: collect(generation)
            )
            natives.install(patch)
        yield


@pytest.fixture
def steps_in_flight(monkeypatch):
    """Asynchronous scheduling, the default on a GPU, which the CPU platform turns off."""
    from vllm.platforms.cpu import CpuPlatform

    usual = CpuPlatform.check_and_update_config.__func__

    def update(platform, config):
        wanted = config.scheduler_config.async_scheduling
        usual(platform, config)
        config.scheduler_config.async_scheduling = wanted

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", classmethod(update))


@pytest.fixture(scope="session")
def engine():
    """A context manager for an `LLM`. Keywords that are not vLLM's are given as `turboquant`."""
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    @contextlib.contextmanager
    def start(model, turboquant=None, **arguments):
        defaults = {
            "kv_cache_dtype": "tq4",
            "dtype": "float32",
            "skip_tokenizer_init": True,
            "kv_cache_memory_bytes": 8 << 20,
            "gpu_memory_utilization": 0.2,
            "max_num_seqs": 16,
            "max_logprobs": -1,
            "disable_log_stats": False,
            "additional_config": {"turboquant": turboquant or {}},
        }
        with contextlib.ExitStack() as stack:
            stack.callback(cleanup_dist_env_and_memory)
            llm = LLM(model, **defaults | arguments)
            stack.callback(llm.llm_engine.engine_core.shutdown)
            yield llm

    return start
