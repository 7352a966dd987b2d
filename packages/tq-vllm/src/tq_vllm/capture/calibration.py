"""Calibrates with the model that the worker has loaded, without touching its KV cache."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.sequence import IntermediateTensors
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata

from tq_cache import Profile
from tq_cache.capture.calibration import cached_profile
from tq_cache.capture.identity import Identity
from tq_cache.capture.recorder import OutputMap, Recorder, output_projection
from tq_cache.capture.sample import calibration_sample
from tq_cache.capture.text import CalibrationText
from tq_core.precision import without_autocast
from tq_vllm import host
from tq_vllm.layers import VllmLayer, recurrent_layers
from tq_vllm.ranks import Ranks

TEXT_KEY = "turboquant_text"
"""Under this key of vLLM's additional config, the user's text reaches every worker."""


@contextlib.contextmanager
def default_torch_settings() -> Iterator[None]:
    """Shields calibration from the settings of a trainer that runs the engine in its own process.

    vLLM runs its model in inference mode, and the buffers that it made there can be written only
    in that mode.
    """
    with (
        without_autocast(),
        torch.inference_mode(),
        torch.device("cpu"),
        set_default_torch_dtype(torch.float32),
    ):
        yield


def model_identity(config: VllmConfig, model: torch.nn.Module, ranks: Ranks) -> Identity:
    parallel = config.parallel_config
    settings = {
        **config.model_config.hf_text_config.to_dict(),
        "max_model_len": config.model_config.max_model_len,
        "tensor_parallel_size": parallel.tensor_parallel_size,
        "pipeline_parallel_size": parallel.pipeline_parallel_size,
    }
    own = Identity.of(model.parameters(), settings)
    digests = ranks.gather(own.weights)
    if len(digests) == 1:
        return own
    return ranks.broadcast(
        replace(own, weights=hashlib.sha256("".join(digests).encode()).hexdigest())
    )


def find_profile(
    runner: Any, layers: dict[int, VllmLayer], identity: Identity, ranks: Ranks, path: str | None
) -> tuple[Profile, str]:
    """Returns the whole model's profile, and where it came from."""
    if path is not None:
        return Profile.load(path, identity), f"read from {path}"
    model_config = runner.model_config
    tokenizer = cached_tokenizer_from_config(model_config)
    text = CalibrationText.of(runner.vllm_config.additional_config.get(TEXT_KEY))
    sample = calibration_sample(
        None if tokenizer is None else tokenizer.encode,
        model_config.get_vocab_size(),
        model_config.max_model_len,
        text=text,
    )
    run = functools.partial(_run, runner, layers)
    return cached_profile(text.recorded_in(identity), sample, run, runner.device, ranks)


def _run(
    runner: Any,
    layers: dict[int, VllmLayer],
    ids: torch.Tensor,
    positions: torch.Tensor,
    recorder: Recorder,
) -> None:
    config, model, pipeline = runner.vllm_config, runner.get_model(), get_pp_group()
    lengths = np.full(len(ids), ids.shape[1], np.int32)
    owners = {child: parent for parent in model.modules() for child in parent.children()}
    with contextlib.ExitStack() as stack:
        for layer in layers.values():
            stack.enter_context(_recording(layer, owners.get(layer.module), recorder))
        metadata = stack.enter_context(_recurrent_state(config, ids.shape, runner.device))
        stack.enter_context(runner.maybe_dummy_run_with_lora(config.lora_config, lengths, None))
        stack.enter_context(
            set_forward_context(
                metadata and metadata | dict.fromkeys(layer.name for layer in layers.values()),
                config,
                ids.numel(),
                slot_mapping={},
                skip_compiled=True,
            )
        )
        output = model(**_inputs(runner, ids.flatten(), positions.flatten()))
    if not pipeline.is_last_rank:
        pipeline.send_tensor_dict(output.tensors)


def _inputs(runner: Any, ids: torch.Tensor, positions: torch.Tensor) -> dict[str, Any]:
    """Returns the model's arguments as vLLM's model runner would pass them."""
    model, pipeline = runner.get_model(), get_pp_group()
    ids, positions = ids.to(runner.device, torch.int32), positions.to(runner.device)
    if runner.model_config.uses_mrope:
        positions = positions.repeat(runner.model_config.mrope_num_dims, 1)
    received = embeddings = None
    if not pipeline.is_first_rank:
        received = IntermediateTensors(pipeline.recv_tensor_dict())
    elif runner.uses_inputs_embeds:
        embeddings = model.embed_input_ids(ids)
    raw = (received is None and embeddings is None) or requires_raw_input_tokens(model)
    return {
        "input_ids": ids if raw else None,
        "positions": positions,
        "intermediate_tensors": received,
        "inputs_embeds": embeddings,
    }


@contextlib.contextmanager
def _recording(layer: VllmLayer, owner: Any, recorder: Recorder) -> Iterator[None]:
    """The recorder takes the place of the layer's backend, whichever that is."""
    projection = output_projection(owner)
    projection = getattr(projection, "base_layer", projection)
    if isinstance(projection, LinearBase):
        # Its `forward` would add up every rank's heads.
        projection = functools.partial(projection.quant_method.apply, projection)
    output_map = OutputMap(projection, layer.module.W_UV if layer.shape.is_mla else None)

    def record(
        query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, output: torch.Tensor
    ) -> None:
        key, value = layer.resolve_shared_kv(key, value)
        with layer.absorbed(query, output) as (query, output):
            # The recorder takes `[2, heads, tokens, dim]`, for the two sequences of a pass.
            inputs = (x.unflatten(0, (2, -1)).transpose(1, 2) for x in (query, key, value))
            result = recorder.attend(layer, layer.scoring, output_map, *inputs)
            output.copy_(result.transpose(1, 2).flatten(0, 1))

    with host.replace_attention(layer.module, record):
        yield


@contextlib.contextmanager
def _recurrent_state(
    config: VllmConfig, shape: torch.Size, device: torch.device
) -> Iterator[dict[str, Any] | None]:
    """Lends the recurrent layers fresh state, and gives the metadata without which they idle."""
    sequences, tokens = shape
    lengths = torch.full((sequences,), tokens, dtype=torch.int32)
    starts = torch.arange(sequences + 1, dtype=torch.int32) * tokens
    # Block 0 means none.
    blocks = torch.arange(1, sequences + 1, dtype=torch.int32, device=device)
    common = CommonAttentionMetadata(
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=lengths.to(device),
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=sequences,
        num_actual_tokens=sequences * tokens,
        max_query_len=tokens,
        max_seq_len=tokens,
        block_table_tensor=blocks[:, None].repeat(1, tokens + config.num_speculative_tokens + 1),
        slot_mapping=torch.full((sequences * tokens,), -1, device=device),
        is_prefilling=torch.ones(sequences, dtype=torch.bool),
    )
    metadata = {}
    with contextlib.ExitStack() as stack:
        for name, layer in recurrent_layers(config).items():
            spec = layer.get_kv_cache_spec(config)
            size = sequences + 1, 1, 1, spec.page_size_bytes
            state = torch.zeros(size, dtype=torch.uint8, device=device)
            stack.enter_context(host.lend_recurrent_state(layer, state))
            builder = layer.get_attn_backend().get_builder_cls()(spec, [name], config, device)
            metadata[name] = builder.build(0, common)
        yield metadata or None
