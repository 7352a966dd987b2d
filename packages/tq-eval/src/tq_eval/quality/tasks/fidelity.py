"""KL, top-1 agreement and perplexity over the end of a passage, scored in decode steps."""

import string
from collections.abc import Iterator

import torch

from tq_eval.decoding import divergences
from tq_eval.engines import Engine
from tq_eval.errors import UserError
from tq_eval.files import digest
from tq_eval.prompts import opening
from tq_eval.tasks.job import Job, Material, Outcome


def text_jobs(material: Material, length: int, samples: int) -> Iterator[Job]:
    """Consecutive passages from the start of the text."""
    start = opening(material.tokenizer)
    size = length - len(start)
    ids = material.text_ids(size * samples)
    if len(ids) < size * samples:
        raise UserError(
            f"the text has {len(ids):,} tokens, and {samples} of --samples at --length {length} "
            f"need {size * samples:,}; lower either, or give a longer --text"
        )
    for first in range(0, len(ids), size):
        yield _job("text", material, start + ids[first : first + size])


def recall_jobs(material: Material, length: int, samples: int) -> Iterator[Job]:
    """A ledger, and then repeats of entries from its first half: no exact window can help."""
    for sample in range(samples):
        random = material.random("recall", length, sample)
        entries = [
            f"Locker {''.join(random.choices(string.ascii_lowercase, k=4))} "
            f"opens with {random.randrange(10_000, 100_000)}.\n"
            for _ in range(length // 4)
        ]
        ledger = opening(material.tokenizer) + material.encode("".join(entries))
        kept = max(1, length - material.scored)
        early = entries[: max(1, len(entries) * kept // len(ledger) // 2)]
        random.shuffle(early)
        repeats = material.encode("\n" + "".join(early * (material.scored // len(early) + 1)))
        yield _job("recall", material, ledger[:kept] + repeats[: material.scored])


def _job(task: str, material: Material, ids: list[int]) -> Job:
    if 2 * material.scored > len(ids):
        raise UserError(f"--scored {material.scored} needs a --length of at least twice that")
    context, continuation, name = ids[: -material.scored], ids[-material.scored :], digest(ids)
    reference = material.scratch / f"{name}.pt"

    def run(engine: Engine, _: list[int]) -> Iterator[Outcome]:
        log_probs, size = engine.predict(context, continuation)
        if log_probs.isnan().any():
            raise UserError("the model's predictions hold NaN")
        if not reference.exists():
            torch.save((log_probs, size), reference)
        exact, exact_size = torch.load(reference)
        kl, top1 = divergences(exact, log_probs)
        nll = -log_probs[range(len(continuation)), continuation]
        measured = {"kl": kl, "top1": top1, "nll": nll}
        values = {key: [float(f"{x:.5g}") for x in xs.tolist()] for key, xs in measured.items()}
        yield {"values": values, "bits": engine.element_bits * size / exact_size}

    return Job(task, len(ids), len(ids), [name], run, needs_exact=True)
