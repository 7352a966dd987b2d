"""The worker's one extra duty: ready the attention layers between loading and cache allocation."""

from dataclasses import replace
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.worker.gpu_worker import Worker

import tq_kernels
from tq_cache.codecs import fit_codecs
from tq_vllm.backend import TurboQuantBackend, pages_backend
from tq_vllm.calibration import find_profile
from tq_vllm.config import read_options, unsupported
from tq_vllm.exact import add_companions

logger = init_logger("vllm.turboquant")


class GpuWorker(Worker):
    def load_model(self, **kwargs: Any) -> None:
        tq_kernels.check_device(self.device)
        super().load_model(**kwargs)
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.model_memory_usage += _prepare(
                self.vllm_config, self.get_model(), self.device
            )


def _prepare(config: VllmConfig, model: torch.nn.Module, device: torch.device) -> int:
    """Returns the device memory that the codecs take."""
    context = config.compilation_config.static_forward_context
    found = [layer for layer in context.values() if isinstance(layer, Attention)]
    layers = {extract_layer_index(layer.layer_name): layer for layer in found}
    if not layers or len(layers) != len(found):
        raise unsupported("models without exactly one ordinary attention in each layer")
    preset, path = read_options(config)
    skipped = {n for n, layer in layers.items() if layer.kv_cache_dtype != preset.name}
    preset = replace(preset, skip_layers=(*preset.skip_layers, *skipped))
    for layer in found:
        # Subclasses and wrapped backends change the mask or the allocation behind our back.
        ours = layer.attn_backend is TurboQuantBackend or layer.kv_cache_dtype != preset.name
        if type(layer) is not Attention or not ours:
            raise unsupported(f"{type(layer).__name__} with {layer.attn_backend.__name__}")
        if layer.sliding_window is not None:
            raise unsupported("sliding windows, even in skipped layers")
    # vLLM would now enlarge our blocks to match a skipped layer's, which this layout does not need.
    config.cache_config.kv_cache_dtype_skip_layers = []

    profile, origin = find_profile(config, model, layers, path)
    codecs = fit_codecs(profile, preset)
    for number, own in codecs.items():
        layer = layers[number]
        layer.impl.codecs, layer.impl.num_sinks = own.to(device), preset.sinks
        layer.attn_backend = pages_backend(own.layout.token_bytes)
    add_companions(config, [layers[number] for number in codecs], preset)
    bits = 8 * sum(c.layout.token_bytes for c in codecs.values())
    elements = sum(c.keys.dim + c.values.dim for c in codecs.values())
    logger.info(
        "TurboQuant %s: %.2f bits per element in pages, %d sinks, a window of %d. Profile %s",
        *(preset.name, bits / elements, preset.sinks, preset.window, origin),
    )
    return sum(layer.nbytes for layer in codecs.values())
