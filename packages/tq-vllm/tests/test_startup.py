import gc
import json
import logging
import re
import subprocess
import sys

import pytest
from driving import ON_GPU, QUANTIZATION, distance, generate, tokens
from families import FAMILIES
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs

from tq_cache import ProfileError


def connector(name, **settings):
    transfer = KVTransferConfig(
        kv_connector=name, kv_role="kv_both", kv_connector_extra_config=settings
    )
    return {"kv_transfer_config": transfer}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_backend": "FLEX_ATTENTION"}, "--attention-backend FLEX_ATTENTION"),
        ({"block_size": 32}, "--block-size 32"),
        ({"kv_sharing_fast_prefill": True}, "--kv-sharing-fast-prefill"),
        ({"kv_offloading_size": 1, "kv_offloading_backend": "lmcache"}, "backend lmcache"),
        (connector("NixlConnector"), "the KV connector NixlConnector.*--kv-offloading-size"),
        (
            connector("OffloadingConnector", spec_name="TieringOffloadingSpec"),
            "offloading with Tier",
        ),
        (
            {"additional_config": {"turboquant": {"mode": "shadow"}}},
            "mode cannot be 'shadow'.*'hybrid'",
        ),
        ({"additional_config": {"turboquant": {"profile": 3}}}, "profile cannot be 3.*string"),
        ({"disable_hybrid_kv_cache_manager": True}, "--disable-hybrid"),
        ({"worker_cls": "my.Worker"}, "the worker my.Worker"),
        ({"additional_config": {"turboquant": {"widow": 8}}}, "unknown option 'widow'"),
        ({"additional_config": {"turboquant": {"window": "8"}}}, "window must be an integer"),
        ({"additional_config": {"turboquant": 8}}, "must be an object"),
    ],
)
def test_unsupported_settings_are_refused_before_any_engine_starts(tiny, arguments, message):
    with pytest.raises(ValueError, match=message):
        EngineArgs(
            tiny, kv_cache_dtype="tq4", skip_tokenizer_init=True, **arguments
        ).create_engine_config()


@pytest.mark.parametrize(
    ("kind", "settings", "arguments", "message"),
    [
        ("bloom", {}, {}, "ALiBi"),
        ("llama", {"head_dim": 24}, {}, "head_size"),
        ("llama", {}, {"max_model_len": 64}, "would save nothing.*Raise --max-model-len"),
        ("llama", {}, {"turboquant": {"window": 1024}}, "would save nothing"),
        ("llama", {}, {"turboquant": {"skip_layers": [2]}}, "cannot skip layer 2"),
        (
            *FAMILIES["shared-kv"],
            {"turboquant": {"skip_layers": [0]}},
            "only one of layers 0 and 2",
        ),
    ],
)
def test_unsupported_layers_are_refused(engine, save_model, kind, settings, arguments, message):
    with (
        pytest.raises(ValueError, match=message),
        engine(save_model(kind, **settings), **arguments),
    ):
        pass


def test_a_named_profile_is_used_if_it_fits_and_refused_if_not(engine, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TQ_CACHE_DIR", str(tmp_path / "first"))
    with engine(tiny):
        (path,) = (tmp_path / "first").glob("*.safetensors")
    monkeypatch.setenv("TQ_CACHE_DIR", str(tmp_path / "second"))
    with engine(tiny, {"profile": str(path)}):
        assert not (tmp_path / "second").exists()
    stale = engine(tiny, {"profile": str(path)}, max_model_len=512)
    with pytest.raises(ProfileError, match="max_model_len=1024, the model 512"), stale:
        pass


def test_the_log_says_what_was_gained(engine, save_model, caplog, monkeypatch):
    # A process's first engine configures logging, which would remove a handler.
    monkeypatch.setattr(logging.getLogger("vllm.turboquant"), "handle", caplog.handler.handle)
    with engine(save_model(max_position_embeddings=1984), dtype="bfloat16") as llm:
        held = llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens
    assert re.search(
        r"tq4: 4\.25 bits per element.*Profile calibrated, and saved to /", caplog.text
    )
    gain = re.search(r"holds ([\d.]+) times the tokens of bfloat16", caplog.text)[1]
    assert float(gain) == pytest.approx(held / ((8 << 20) / (2 * 2 * 128 * 2)), 0.01)


@pytest.mark.skipif(ON_GPU, reason="on a GPU every start takes these steps")
@pytest.mark.parametrize(
    ("family", "mode"),
    [("mla", "hybrid"), ("shared-kv", "capture_only"), ("convolution", "hybrid")],
)
def test_the_dummy_runs_of_a_start_on_a_gpu(engine, save_model, monkeypatch, family, mode):
    """With no cache, then with a small one that is thrown away, then with the real one."""
    from vllm.v1.worker.gpu import cudagraph_utils
    from vllm.v1.worker.gpu.warmup import warmup_kernels

    from tq_vllm.cpu.worker import CpuWorker

    usual, pools = CpuWorker.determine_available_memory, []

    def measure(worker):
        runner = worker.model_runner
        runner._dummy_run(64, skip_attn=True, is_profile=True)
        monkeypatch.setattr(runner.compilation_config, "max_cudagraph_capture_size", 4)
        with set_current_vllm_config(worker.vllm_config):
            cudagraph_utils._init_minimal_kv_cache_for_profiling(runner)
        runner._dummy_run(4, uniform_decode=True)
        layers = runner.compilation_config.static_forward_context.values()
        pools.extend(
            StorageWeakRef(x.kv_cache.untyped_storage()) for x in layers if hasattr(x, "impl")
        )
        # MLA layers would otherwise set gigabytes aside for the prefill of vLLM's own backends.
        assert not any(getattr(x, "chunked_prefill_workspace_size", 0) for x in layers)
        cudagraph_utils._teardown_profiling_state(runner)
        return usual(worker)

    def warm_up(worker):
        warmup_kernels(worker.model_runner, worker.execute_model, worker.sample_tokens)

    monkeypatch.setattr(CpuWorker, "determine_available_memory", measure)
    kind, settings = FAMILIES[family]
    folder = save_model(kind, **settings)
    with engine(folder, {"mode": mode}, max_num_seqs=4) as llm:
        gc.collect(2)
        assert pools
        assert all(pool.expired() for pool in pools)
        llm.collective_rpc(warm_up)
        (request,) = generate(llm, [tokens(300, 0)], steps=2)
    assert distance(request, AutoModelForCausalLM.from_pretrained(folder)) < QUANTIZATION


ON_A_PRETEND_H100 = """
import json, os, sys, types
sys.modules["vllm._C_stable_libtorch"] = types.ModuleType("absent")
import torch, vllm.platforms
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms.cuda import CudaPlatformBase
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig
import tq_vllm

class H100(CudaPlatformBase):
    get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))

def choose(dtype, backend=None):
    selector = AttentionSelectorConfig(128, torch.bfloat16, dtype, None)
    return platform.get_attn_backend_cls(backend, selector)

def others():
    config = VllmConfig(device_config=vllm.config.DeviceConfig("cuda"))
    with set_current_vllm_config(config):
        backends = [choose(dtype, AttentionBackendEnum.TRITON_ATTN) for dtype in ("auto", "fp8")]
    return [*backends, config.parallel_config.worker_cls]

platform = vllm.platforms._current_platform = H100()
before, environment = others(), dict(os.environ)
assert tq_vllm.cpu_platform() is None
tq_vllm.register()
assert dict(os.environ) == environment
assert "tq_vllm.configure" not in sys.modules
print(json.dumps([before, others(), choose("tq4")]))
"""


def test_on_cuda_the_dtype_alone_selects_the_backend_and_nothing_else_changes(user_environment):
    environment = {name: x for name, x in user_environment.items() if name != "TQ_VLLM_CPU"}
    output = subprocess.check_output([sys.executable, "-c", ON_A_PRETEND_H100], env=environment)
    before, after, ours = json.loads(output.splitlines()[-1])
    assert before == after
    assert ours == "tq_vllm.score.backend.TurboQuantBackend"
