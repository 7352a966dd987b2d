"""Makes the needle-in-a-haystack jobs.

One haystack holds a needle at each depth, and distractors of the same form. It is prefilled once,
and each needle is then asked for separately.
"""

import itertools
import re
from collections.abc import Iterator

from tq_eval.engines.base import EvalEngine
from tq_eval.errors import UserError
from tq_eval.files import digest
from tq_eval.quality.tasks.job import EvalJob, Outcome, TaskInputs

_COLOURS = "red blue green black white yellow purple orange silver golden brown pink".split()  # noqa: SIM905
_THINGS = (  # noqa: SIM905
    "door tower garden bridge chest cellar wagon cabin gate vault attic barn mill harbour temple "
    "castle tunnel kitchen library stable"
).split()
_KEYS = [" ".join(pair) for pair in itertools.product(_COLOURS, _THINGS)]
_INSTRUCTION = "Several passcodes are hidden in the text below. Remember them.\n\n"
_ANSWER_TOKENS = 12
_MARGIN = 64
"""This many tokens of filler precede the question, to keep needles out of the exact window."""
_SENTENCE_TOKENS = 24


def jobs(inputs: TaskInputs, length: int, samples: int) -> Iterator[EvalJob]:
    if inputs.needles + inputs.distractors > len(_KEYS):
        raise UserError(f"--needles and --distractors can be at most {len(_KEYS)} together")
    if not (source := inputs.text_ids(max(length, 1 << 15))):
        raise UserError("the text is empty")
    for sample in range(samples):
        yield _job(inputs, source, length, sample)


def _job(inputs: TaskInputs, source: list[int], length: int, sample: int) -> EvalJob:
    random, count = inputs.random("needle", length, sample), inputs.needles
    keys = random.sample(_KEYS, count + inputs.distractors)
    codes = [str(code) for code in random.sample(range(100_000, 1_000_000), len(keys))]
    depths = [(i + 0.5) / count for i in range(count)] + [random.random() for _ in keys[count:]]
    lines = [
        inputs.encode(f"\nThe passcode of the {key} is {code}.\n")
        for key, code in zip(keys, codes, strict=True)
    ]
    before, after = inputs.template_tokens()
    questions = [
        inputs.encode(f"\n\nWhat is the passcode of the {key}?\n")
        + after
        + inputs.encode(f"The passcode of the {key} is")
        for key in keys[:count]
    ]
    context = before + inputs.encode(_INSTRUCTION)
    needle_tokens, question_tokens = sum(map(len, lines)), max(map(len, questions))
    filler_len = length - len(context) - needle_tokens - question_tokens - _ANSWER_TOKENS
    if filler_len < _MARGIN:
        raise UserError(f"{len(keys)} needles and distractors do not fit in --length {length}")
    start = random.randrange(len(source))
    filler = list(itertools.islice(itertools.cycle(source), start, start + filler_len))
    used = 0
    for depth, line in sorted(zip(depths, lines, strict=True)):
        position = _sentence_end(inputs, filler, used, int(depth * (filler_len - _MARGIN)))
        context += filler[used:position] + line
        used = position
    context += filler[used:]

    def run(engine: EvalEngine, indices: list[int]) -> Iterator[Outcome]:
        answers = engine.answer(context, [questions[i] for i in indices], _ANSWER_TOKENS)
        for i, answer in zip(indices, answers, strict=True):
            found = re.findall(r"\d+", answer)[:1] == [codes[i]]
            values = {"score": [float(found)]}
            yield {"values": values, "depth": depths[i], "expected": codes[i], "answer": answer}

    context_id = digest(context)
    ids = [digest((context_id, question)) for question in questions]
    return EvalJob("needle", length, max_tokens=length, ids=ids, run=run)


def _sentence_end(inputs: TaskInputs, filler: list[int], earliest: int, position: int) -> int:
    """Returns the end of a sentence or a line shortly before `position`, or else `position`."""
    for end in range(position, max(earliest, position - _SENTENCE_TOKENS), -1):
        if inputs.tokenizer.decode(filler[end - 1 : end]).endswith((".", "\n")):
            return end
    return position
