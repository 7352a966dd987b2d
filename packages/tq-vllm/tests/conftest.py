"""The real engine runs in this process: on the CPU, or with TQ_TEST_GPU=1 on the GPU."""

import gc
import os

import pytest
from families import save_checkpoint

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
    """`families.save_checkpoint`, into a new folder."""

    def save(kind="llama", **settings):
        return save_checkpoint(tmp_path_factory.mktemp(kind), kind, **settings)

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
    from driving import ON_GPU, running_engine
    from transformers import AutoConfig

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
        arguments = defaults | arguments
        # On CUDA, vLLM's MLA prefill backends take only 16-bit types.
        on_gpu_in_float32 = ON_GPU and arguments["dtype"] == "float32"
        if on_gpu_in_float32 and hasattr(AutoConfig.from_pretrained(model), "kv_lora_rank"):
            arguments["dtype"] = "float16"
        return running_engine(model, **arguments)

    return start
