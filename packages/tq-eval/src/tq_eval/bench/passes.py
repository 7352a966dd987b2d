"""Builds decode steps to time, alone or as the layers of one forward pass."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tq_eval.bench.timing import Calls
from tq_kernels import PAGE_TOKENS, Batch, ForwardPass, LayerCache, Scoring
from tq_kernels.synthetic import Problem, Shape


class AttendArguments(NamedTuple):
    """Holds the arguments of `tq_kernels.attend`."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    cache: LayerCache
    batch: Batch
    scoring: Scoring


def last_step(shape: Shape, lengths: Sequence[int], device: torch.device) -> AttendArguments:
    """Returns a step with one new token per request. Pages hold random codes and are not shared."""
    page_counts = [math.ceil(length / PAGE_TOKENS) for length in lengths]
    # Allocate the pages for a batch of equal lengths, then deal them out by the real lengths.
    mean_len = math.ceil(sum(page_counts) / len(lengths)) * PAGE_TOKENS
    problem = Problem(shape, [mean_len] * len(lengths), str(device), history=mean_len - 1)
    step = AttendArguments(*problem.last_step())
    rows = step.batch.page_table.flatten()[: sum(page_counts)].split(page_counts)
    seq_lens = torch.tensor(lengths, dtype=torch.int32, device=device)
    batch = replace(
        step.batch,
        seq_lens=seq_lens,
        exact_starts=(seq_lens - shape.window).clamp_min(0),
        page_table=torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True),
    )
    return step._replace(batch=batch)


def with_own_memory(step: AttendArguments) -> AttendArguments:
    """Returns the step with a copy of its cache, which is quicker than fitting new codecs."""
    return step._replace(cache=copy.deepcopy(step.cache))


def _as_layer(forward: ForwardPass, step: AttendArguments) -> None:
    forward.attend(*step, store=True)


def forward_pass(
    steps: Sequence[AttendArguments],
    layers: int,
    start: Callable[[], Any] = ForwardPass,
    run_layer: Callable[[Any, AttendArguments], None] = _as_layer,
) -> Calls:
    """Returns a call for each layer of one forward pass.

    The first call also plans the pass, and the last also encodes its new tokens. The layers cycle
    through the caches of `steps`, and all use the first step's batch.
    """
    forward = None

    def call(number: int, step: AttendArguments) -> None:
        nonlocal forward
        if number == 0 or forward is None:
            forward = start()
        run_layer(forward, step._replace(batch=steps[0].batch))
        if number == layers - 1:
            forward.encode()

    turns = zip(range(layers), itertools.cycle(steps), strict=False)
    return [functools.partial(call, number, step) for number, step in turns]
