"""Measures KL, top-1 agreement and perplexity over the end of a passage, in decode steps."""

import string
from collections.abc import Iterator

import torch

from tq_eval.engines.base import EvalEngine
from tq_eval.errors import UserError
from tq_eval.files import digest
from tq_eval.inputs import start_tokens
from tq_eval.quality.divergence import divergences
from tq_eval.quality.tasks.job import EvalJob, Outcome, TaskInputs


def text_jobs(inputs: TaskInputs, length: int, samples: int) -> Iterator[EvalJob]:
    """Yields a job for each of `samples` consecutive passages from the start of the text."""
    start = start_tokens(inputs.tokenizer)
    size = length - len(start)
    ids = inputs.text_ids(size * samples)
    if len(ids) < size * samples:
        raise UserError(
            f"the text has {len(ids):,} tokens, and {samples} of --samples at --length {length} "
            f"need {size * samples:,}; lower either, or give a longer --text"
        )
    for first in range(0, len(ids), size):
        yield _job("text", inputs, start + ids[first : first + size])


def recall_jobs(inputs: TaskInputs, length: int, samples: int) -> Iterator[EvalJob]:
    """Yields passages of random entries that end by repeating entries from their first half.

    The repeats can be predicted only from compressed history, far outside the exact window.
    """
    for sample in range(samples):
        random = inputs.random("recall", length, sample)
        entries = [
            f"Locker {''.join(random.choices(string.ascii_lowercase, k=4))} "
            f"opens with {random.randrange(10_000, 100_000)}.\n"
            for _ in range(length // 4)
        ]
        ledger = start_tokens(inputs.tokenizer) + inputs.encode("".join(entries))
        context_len = max(1, length - inputs.scored)
        entries_in_context = len(entries) * context_len // len(ledger)
        early = entries[: max(1, entries_in_context // 2)]
        random.shuffle(early)
        repeats = inputs.encode("\n" + "".join(early * (inputs.scored // len(early) + 1)))
        yield _job("recall", inputs, ledger[:context_len] + repeats[: inputs.scored])


def _job(task: str, inputs: TaskInputs, ids: list[int]) -> EvalJob:
    if 2 * inputs.scored > len(ids):
        raise UserError(f"--scored {inputs.scored} needs a --length of at least twice that")
    context, continuation = ids[: -inputs.scored], ids[-inputs.scored :]
    sample_id = digest(ids)
    reference_path = inputs.scratch / f"{sample_id}.pt"

    def run(engine: EvalEngine, _: list[int]) -> Iterator[Outcome]:
        log_probs, cache_size = engine.predict(context, continuation)
        if log_probs.isnan().any():
            raise UserError("the model's predictions hold NaN")
        # The exact cache runs first, so its predictions become the reference.
        if not reference_path.exists():
            torch.save((log_probs, cache_size), reference_path)
        reference, reference_size = torch.load(reference_path)
        kl, top1 = divergences(reference, log_probs)
        nll = -log_probs[range(len(continuation)), continuation]
        measured = {"kl": kl, "top1": top1, "nll": nll}
        values = {key: [float(f"{x:.5g}") for x in xs.tolist()] for key, xs in measured.items()}
        yield {"values": values, "bits": engine.element_bits * cache_size / reference_size}

    return EvalJob(
        task, length=len(ids), max_tokens=len(ids), ids=[sample_id], run=run, needs_exact=True
    )
