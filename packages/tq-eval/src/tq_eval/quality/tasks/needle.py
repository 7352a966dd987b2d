"""Needles in a haystack.

One haystack holds a needle at each depth, and distractors of the same form. It is read once, and
every needle is then asked for on its own, so a row of the grid costs one prefill.
"""

import itertools
import re
from collections.abc import Iterator

from tq_eval.engines import Engine
from tq_eval.errors import UserError
from tq_eval.files import digest
from tq_eval.tasks.job import Job, Material, Outcome

_COLOURS = "red blue green black white yellow purple orange silver golden brown pink".split()  # noqa: SIM905
_THINGS = (  # noqa: SIM905
    "door tower garden bridge chest cellar wagon cabin gate vault attic barn mill harbour temple "
    "castle tunnel kitchen library stable"
).split()
_KEYS = [" ".join(pair) for pair in itertools.product(_COLOURS, _THINGS)]
_INSTRUCTION = "Several passcodes are hidden in the text below. Remember them.\n\n"
_ANSWER_TOKENS = 12
_MARGIN = 64
"""Tokens of plain hay before the question, which keep every needle out of the exact window."""
_SENTENCE_TOKENS = 24


def jobs(material: Material, length: int, samples: int) -> Iterator[Job]:
    if material.needles + material.distractors > len(_KEYS):
        raise UserError(f"--needles and --distractors can be at most {len(_KEYS)} together")
    if not (hay := material.text_ids(max(length, 1 << 15))):
        raise UserError("the text is empty")
    for sample in range(samples):
        yield _job(material, hay, length, sample)


def _job(material: Material, source: list[int], length: int, sample: int) -> Job:
    random, count = material.random("needle", length, sample), material.needles
    keys = random.sample(_KEYS, count + material.distractors)
    codes = [str(code) for code in random.sample(range(100_000, 1_000_000), len(keys))]
    depths = [(i + 0.5) / count for i in range(count)] + [random.random() for _ in keys[count:]]
    lines = [
        material.encode(f"\nThe passcode of the {key} is {code}.\n")
        for key, code in zip(keys, codes, strict=True)
    ]
    before, after = material.frame()
    questions = [
        material.encode(f"\n\nWhat is the passcode of the {key}?\n")
        + after
        + material.encode(f"The passcode of the {key} is")
        for key in keys[:count]
    ]
    context = before + material.encode(_INSTRUCTION)
    room = length - len(context) - sum(map(len, lines)) - max(map(len, questions)) - _ANSWER_TOKENS
    if room < _MARGIN:
        raise UserError(f"{len(keys)} needles and distractors do not fit in --length {length}")
    first = random.randrange(len(source))
    hay, used = list(itertools.islice(itertools.cycle(source), first, first + room)), 0
    for depth, line in sorted(zip(depths, lines, strict=True)):
        place = _sentence_end(material, hay, used, int(depth * (room - _MARGIN)))
        context += hay[used:place] + line
        used = place
    context += hay[used:]

    def run(engine: Engine, indices: list[int]) -> Iterator[Outcome]:
        answers = engine.answer(context, [questions[i] for i in indices], _ANSWER_TOKENS)
        for i, answer in zip(indices, answers, strict=True):
            found = re.findall(r"\d+", answer)[:1] == [codes[i]]
            values = {"score": [float(found)]}
            yield {"values": values, "depth": depths[i], "expected": codes[i], "answer": answer}

    name = digest(context)
    return Job("needle", length, length, [digest((name, question)) for question in questions], run)


def _sentence_end(material: Material, hay: list[int], earliest: int, place: int) -> int:
    """A little before `place` if a sentence or a line ends there, or else `place`."""
    for end in range(place, max(earliest, place - _SENTENCE_TOKENS), -1):
        if material.tokenizer.decode(hay[end - 1 : end]).endswith((".", "\n")):
            return end
    return place
