"""Decode steps to time, alone or as the layers of one forward pass."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tq_eval.bench.timing import Calls
from tq_kernels import PAGE_TOKENS, Batch, ForwardPass, LayerCache, Scoring
from tq_kernels.synthetic import Problem, Shape


class LayerStep(NamedTuple):
    """The arguments of `tq_kernels.attend`."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    cache: LayerCache
    batch: Batch
    scoring: Scoring


def last_step(shape: Shape, lengths: Sequence[int], device: torch.device) -> LayerStep:
    """One new token for each request, over random codes. No page is read twice."""
    columns = [-(-length // PAGE_TOKENS) for length in lengths]
    # An even batch has the pages, and the requests then take as many of them as they need.
    mean = -(-sum(columns) // len(lengths)) * PAGE_TOKENS
    problem = Problem(shape, [mean] * len(lengths), str(device), history=mean - 1)
    step = LayerStep(*problem.last_step())
    rows = step.batch.page_table.flatten()[: sum(columns)].split(columns)
    seq_lens = torch.tensor(lengths, dtype=torch.int32, device=device)
    batch = replace(
        step.batch,
        seq_lens=seq_lens,
        exact_starts=(seq_lens - shape.window).clamp_min(0),
        page_table=torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True),
    )
    return step._replace(batch=batch)


def with_own_memory(step: LayerStep) -> LayerStep:
    """The same step over a copy of its codecs and pools, which is quicker than fitting new ones."""
    return step._replace(cache=copy.deepcopy(step.cache))


def _as_layer(forward: ForwardPass, step: LayerStep) -> None:
    forward.attend(*step, store=True)


def forward_pass(
    steps: Sequence[LayerStep],
    layers: int,
    start: Callable[[], Any] = ForwardPass,
    run_layer: Callable[[Any, LayerStep], None] = _as_layer,
) -> Calls:
    """A call for each layer. The first also plans the pass, and the last also encodes its tokens.

    The layers take turns at the caches of `steps`, and share the first one's batch.
    """
    forward = None

    def call(number: int, step: LayerStep) -> None:
        nonlocal forward
        if number == 0 or forward is None:
            forward = start()
        run_layer(forward, step._replace(batch=steps[0].batch))
        if number == layers - 1:
            forward.encode()

    turns = zip(range(layers), itertools.cycle(steps), strict=False)
    return [functools.partial(call, number, step) for number, step in turns]
