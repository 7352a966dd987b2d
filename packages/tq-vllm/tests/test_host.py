"""What the plugin assumes of vLLM beyond its extension points. These fail when vLLM changes it."""

import ast
import inspect
import logging
import tomllib
from pathlib import Path

import pytest
from vllm import _cpu_ops
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler import (
    OffloadingConnectorScheduler,
)
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.platforms.interface import Platform
from vllm.v1.attention.backend import AttentionImpl
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker

import tq_vllm

SOURCE = Path(tq_vllm.__file__).parent


@pytest.mark.parametrize(
    ("function", "leading"),
    [
        (Platform.check_and_update_config, "vllm_config"),
        (Platform.get_attn_backend_cls, "selected_backend attn_selector_config num_heads"),
        (Platform.update_block_size_for_backend, "vllm_config"),
        (Platform.get_kv_cache_config_builder_cls, "vllm_config"),
        (Attention.get_kv_cache_config, "self vllm_config"),
        (AttentionImpl.forward, "self layer query key value kv_cache attn_metadata output"),
        (MLAAttention.forward_impl, "self q k_c_normed k_pe kv_cache attn_metadata output"),
        (MLAAttention._prepare_mqa_query, "self mqa_q qrep_decode"),
        (MLAAttention._v_up_proj, "self x out"),
        (EngineCore.collective_rpc, "self method timeout"),
        (KVCacheManager.get_computed_blocks, "self request max_cache_hit_length"),
        (KVCacheManager.get_computed_blocks_for_connector, "self request max_cache_hit_length"),
        (
            OffloadingConnectorScheduler.get_num_new_matched_tokens,
            "self request num_computed_tokens max_num_new_tokens",
        ),
    ],
)
def test_wrapped_and_private_methods_keep_their_parameters(function, leading):
    assert list(inspect.signature(function).parameters)[: len(leading.split())] == leading.split()


def test_other_assumptions():
    assert {"cache_config", "prefix"} <= inspect.signature(Attention.__init__).parameters.keys()
    assert "reclaimable=self._kv_cache_reclaimable" in inspect.getsource(Worker.reload_weights)
    workspace = inspect.getsource(MLAAttention.chunked_prefill_workspace_size.fget)
    assert "if self._chunked_prefill_workspace_size is None" in workspace
    assert "torch.ops._C.init_cpu_memory_env(" in inspect.getsource(CPUWorker)
    assert "torch.ops._C.cpu_topk_topp_exact(logits, k, p)" in inspect.getsource(_cpu_ops)


def test_only_the_host_module_uses_private_names():
    def private(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                yield node.attr
            elif isinstance(node, ast.ImportFrom):
                yield from (*node.module.split("."), *(alias.name for alias in node.names))

    found = {
        (path.name, name)
        for path in SOURCE.rglob("*.py")
        for name in private(path)
        if name.startswith("_")
        and not name.endswith("__")
        and name != "_asdict"
        and name != "_replace"
    }
    expected = (
        "_C",
        "_chunked_prefill_workspace_size",
        "_kv_cache_reclaimable",
        "_prepare_mqa_query",
        "_v_up_proj",
    )
    assert found == {("host.py", name) for name in expected}


def test_only_the_host_module_replaces_attributes_and_it_imports_no_other():
    patching = {path.name for path in SOURCE.rglob("*.py") if "setattr" in path.read_text()}
    assert patching == {"host.py"}
    assert "tq_vllm" not in (SOURCE / "host.py").read_text()


def test_an_untested_vllm_is_named_and_left_alone(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    monkeypatch.setattr(tq_vllm, "version", lambda name: "0.37.1+cu130")
    monkeypatch.setattr("tq_vllm.plugin.install", lambda: pytest.fail("it was installed"))
    tq_vllm.register()
    assert "tested with vLLM 0.36.0, and this is 0.37.1" in caplog.text
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert f"vllm=={tq_vllm.VLLM_VERSION}" in project["dependencies"]
