"""The worker calibrates and prepares the attention layers between loading and cache allocation.

It calibrates them again whenever the weights are reloaded.
"""

import contextlib
import itertools
import time
from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.utils.mem_utils import DeviceMemoryProfiler
from vllm.v1.worker.gpu_worker import Worker

import tq_kernels
from tq_cache import Preset
from tq_cache.capture.identity import Identity
from tq_cache.score.prefill import Prefill
from tq_vllm import host
from tq_vllm.capture.calibration import default_torch_settings, find_profile, model_identity
from tq_vllm.checks import unsupported
from tq_vllm.layers import VllmLayer, find_layers
from tq_vllm.log import logger
from tq_vllm.options import Options, read_options
from tq_vllm.ranks import Ranks, RanksWithoutDisk
from tq_vllm.score.companions import request_pools
from tq_vllm.score.engines import choose_prefills
from tq_vllm.score.shadow import Shadow
from tq_vllm.score.step import CompressedLayer
from tq_vllm.store.codecs import fit_rank_codecs, refit_in_place
from tq_vllm.store.specs import pool_specs, set_block_size

_REPORT_SECONDS = 60


class GpuWorker(Worker):
    _fitted_weights: str | None = None
    """This is the digest of the weights that the codecs fit, or None after a failed reload."""
    _has_stale_pages = False
    """This is true while the scheduler may hand out pages that were written before a reload."""

    def load_model(self, **kwargs: Any) -> None:
        tq_kernels.check_device(self.device)
        options = read_options(self.vllm_config)
        with contextlib.ExitStack() as stack:
            if options.skip_dtype != "auto":
                skipped = options.preset.skip_layers
                stack.enter_context(host.cache_dtype_for(skipped, options.skip_dtype))
            super().load_model(**kwargs)
        # This is outside the allocator that sleep empties, so the codecs outlast it.
        with set_current_vllm_config(self.vllm_config), DeviceMemoryProfiler(self.device) as memory:
            self._compress(options)
        self.model_runner.model_memory_usage += max(0, memory.consumed_memory)

    @default_torch_settings()
    def _compress(self, options: Options) -> None:
        config, ranks = self.vllm_config, Ranks()
        layers = find_layers(config)
        ours = {n: layer for n, layer in layers.items() if _is_compressed(layer, options)}
        preset = _with_skipped_layers(options.preset, layers, ours, ranks)
        prefills, engine = choose_prefills(config, ours.values(), self.device)
        identity = model_identity(config, self.get_model(), ranks)
        self._profile, origin = find_profile(
            self.model_runner, layers, identity, ranks, options.profile
        )
        fitted = fit_rank_codecs(self._profile, preset, ours, self.model_config.use_mla, ranks)
        codecs = {number: own.to(self.device) for number, own in fitted.items()}
        self._layers, self._preset, self._codecs = layers, preset, codecs
        self._fitted_weights = identity.weights
        set_block_size(config, list(codecs.values()), ranks)
        self._bind_layers(ours, prefills, shadow=options.mode == "capture_only")
        sizes = [(c.layout.token_bytes, c.token_dim) for c in codecs.values()]
        stored, elements = map(sum, zip(*itertools.chain(*ranks.gather(sizes)), strict=True))
        logger.info_once(
            "TurboQuant %s: %.2f bits per element in pages, %d sinks, a window of %d. "
            "Prefill by %s. Profile %s",
            *(preset.name, 8 * stored / elements, preset.sinks, preset.window, engine, origin),
        )

    def _bind_layers(
        self, ours: dict[int, VllmLayer], prefills: dict[int, Prefill], shadow: bool
    ) -> None:
        """Asks vLLM for each cache's pools, and gives each layer's backend what it needs to run."""
        config, pools = self.vllm_config, {}
        for number, codecs in self._codecs.items():
            specs = pool_specs(config, ours[number], codecs, self._preset)
            pools[number] = request_pools(config, ours[number], specs, shadow)
        exposed = set(ours) if shadow else _before_other_backends(config, self._layers, ours)
        self._shadows: dict[int, Shadow] = {}
        self._reported = time.monotonic()
        for number, layer in ours.items():
            compressed = CompressedLayer(
                layer,
                self._codecs[layer.source],
                pools[layer.source],
                num_sinks=self._preset.sinks,
                prefill=prefills.get(number),
                clears_null_block=number in exposed,
                num_layers=len(ours),
                max_num_seqs=config.scheduler_config.max_num_seqs,
                max_num_tokens=config.scheduler_config.max_num_batched_tokens,
            )
            if shadow:
                self._shadows[number] = Shadow(compressed, self.device)
                host.observe_attention(layer.module, self._shadows[number])
            else:
                layer.module.impl.bind(compressed)

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        for shadow in self._shadows.values():
            shadow.reset()
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        reload_failed = self._fitted_weights is None or self._has_stale_pages
        if reload_failed and scheduler_output.total_num_scheduled_tokens:
            raise RuntimeError(
                "The last reload_weights did not finish, so TurboQuant's codecs or pages may not "
                "fit the weights. A reload must succeed before the engine is given requests."
            )
        if self._shadows and time.monotonic() > self._reported + _REPORT_SECONDS:
            self.turboquant_report()
        return super().execute_model(scheduler_output)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        """Also recalibrates. If either fails, no step runs until a later reload succeeds."""
        previous, self._fitted_weights = self._fitted_weights, None
        self._has_stale_pages = True
        ranks, loaded = RanksWithoutDisk(), False
        try:
            super().reload_weights(*args, **kwargs)
            loaded = True
        finally:
            # A rank that failed takes part too, or the others would wait for it forever.
            loaded_everywhere = all(ranks.gather(loaded))
        if not loaded_everywhere:
            raise RuntimeError("Another rank failed to reload its weights.")
        with default_torch_settings(), set_current_vllm_config(self.vllm_config):
            identity = model_identity(self.vllm_config, self.get_model(), ranks)
            if any(ranks.gather(identity.weights != previous)):
                self._recalibrate(identity, ranks)
        self._fitted_weights = identity.weights

    def _recalibrate(self, identity: Identity, ranks: RanksWithoutDisk) -> None:
        """The profile is not saved, because training would leave a file for every update."""
        started = time.monotonic()
        for layer in self._layers.values():
            # The kernels read a float32 copy of a layer's learned sinks.
            if layer.scoring.sink_logits is not None:
                layer.scoring.sink_logits.copy_(layer.module.impl.sinks)
        with host.memory_for_weight_update(self):
            profile, _ = find_profile(self.model_runner, self._layers, identity, ranks, None)
        for number, codecs in self._codecs.items():
            refit_in_place(codecs, profile, self._preset, self._layers[number])
        self._profile = profile
        for shadow in self._shadows.values():
            shadow.reset()
        logger.info("TurboQuant calibrated the new weights in %.1f s", time.monotonic() - started)

    def turboquant_has_stale_pages(self) -> bool:
        return self._has_stale_pages

    def turboquant_pages_were_cleared(self) -> None:
        self._has_stale_pages = False

    def turboquant_report(self) -> dict[int, dict[str, float]]:
        """In `capture_only`, logs and returns each layer's attention error on this rank."""
        self._reported = time.monotonic()
        report = {number: shadow.report() for number, shadow in self._shadows.items()}
        if tokens := max((layer["tokens"] for layer in report.values()), default=0):
            errors = ", ".join(f"{n}: {layer['error']:.2%}" for n, layer in report.items())
            logger.info("TurboQuant's attention error by layer, over %d tokens: %s", tokens, errors)
        return report

    def turboquant_save_profile(self, path: str) -> None:
        if Ranks().is_leader:
            self._profile.save(path)


def _is_compressed(layer: VllmLayer, options: Options) -> bool:
    dtype, preset = layer.module.kv_cache_dtype, options.preset
    if options.mode == "hybrid":
        return dtype == preset.name
    if dtype != "auto":
        raise unsupported(
            f"capture_only beside this checkpoint's {dtype} cache", 'Use the mode "hybrid"'
        )
    return layer.number not in preset.skip_layers


def _before_other_backends(
    config: VllmConfig, layers: dict[int, VllmLayer], ours: dict[int, VllmLayer]
) -> set[int]:
    """Returns the compressed layers that may run last before a skipped or a draft layer."""
    if len(ours) == len(layers) and config.speculative_config is None:
        return set()
    return {n for n, following in itertools.pairwise([*layers, -1]) if following not in ours}


def _with_skipped_layers(
    preset: Preset, layers: dict[int, VllmLayer], ours: dict[int, VllmLayer], ranks: Ranks
) -> Preset:
    """Skips the caches that any rank leaves uncompressed, whichever flag or option asked."""
    readers = {number: layer.source for number, layer in layers.items() if not layer.owns_cache}
    for reader, source in readers.items():
        if (reader in ours) != (source in ours):
            raise unsupported(
                f"skipping only one of layers {source} and {reader}, which share a KV cache",
                "Skip both or neither",
            )
    skipped = ranks.union([*preset.skip_layers, *layers.keys() - ours])
    return replace(preset, skip_layers=tuple(skipped - ranks.union(readers)))
