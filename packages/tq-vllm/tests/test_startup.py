import json
import subprocess
import sys

import pytest
from vllm.engine.arg_utils import EngineArgs

from tq_cache import ProfileError


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"},
            "--tensor-parallel-size",
        ),
        ({"attention_backend": "TRITON_ATTN"}, "--attention-backend"),
        ({"enable_lora": True}, "--enable-lora"),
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
        ("mistral", {"sliding_window": 64}, {}, "sliding window"),
        ("llama", {"head_dim": 24}, {}, "head_size"),
        ("llama", {}, {"block_size": 128}, "--block-size 128"),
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
assert "tq_vllm.config" not in sys.modules
print(json.dumps([before, others(), choose("tq4")]))
"""


def test_on_cuda_the_dtype_alone_selects_the_backend_and_nothing_else_changes(user_environment):
    environment = {name: x for name, x in user_environment.items() if name != "TQ_VLLM_CPU"}
    output = subprocess.check_output([sys.executable, "-c", ON_A_PRETEND_H100], env=environment)
    before, after, ours = json.loads(output.splitlines()[-1])
    assert before == after
    assert ours == "tq_vllm.backend.TurboQuantBackend"
