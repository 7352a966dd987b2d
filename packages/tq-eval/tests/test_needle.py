import re

import pytest

import tq_kernels
from tq_eval.cli.options import DEFAULT_MODEL
from tq_eval.engines.hf import TransformersEngine
from tq_eval.inputs import load_model, load_tokenizer, read_text
from tq_eval.quality.tasks.job import TaskInputs
from tq_eval.quality.tasks.registry import make_jobs


class Reader:
    """An engine that looks the answer up, and keeps the prompts."""

    def __init__(self, tokenizer):
        self.tokenizer, self.prompts = tokenizer, []

    def answer(self, context, questions, max_tokens):
        text = self.tokenizer.decode(context)
        for question in questions:
            self.prompts.append((context, question, max_tokens))
            start = self.tokenizer.decode(question).splitlines()[-1]
            yield re.search(start + r"( \d+)", text)[1]


@pytest.mark.parametrize("length", [1024, 262_144])
def test_needles_lie_at_their_depths_among_distractors(tmp_path, length):
    tokenizer = load_tokenizer(DEFAULT_MODEL)
    inputs = TaskInputs(tokenizer, length, read_text(None), tmp_path, needles=4, distractors=7)
    (job,), reader = make_jobs(["needle"], inputs, [length], 1), Reader(tokenizer)
    outcomes = list(job.run(reader, [0, 1, 2, 3]))
    assert [outcome["depth"] for outcome in outcomes] == [0.125, 0.375, 0.625, 0.875]
    assert all(outcome["values"] == {"score": [1]} for outcome in outcomes)
    assert max(len(c) + len(q) + answer for c, q, answer in reader.prompts) == length
    context = reader.prompts[0][0]
    text = tokenizer.decode(context)
    assert text.count("The passcode of") == 11
    assert "passcode" not in tokenizer.decode(context[-64:])
    for outcome in outcomes:
        place = len(inputs.encode(text[: text.index(outcome["expected"])])) / length
        assert place == pytest.approx(outcome["depth"], abs=150 / length + 0.001)


def test_a_real_model_finds_needles_in_its_pages_and_none_once_they_are_ruined(
    tmp_path, monkeypatch
):
    """The whole prompt would fit one prefill chunk, in which no token reads a page."""
    model, tokenizer = load_model(DEFAULT_MODEL)
    inputs = TaskInputs(tokenizer, 8192, read_text(None), tmp_path, needles=2, distractors=1)
    (job,) = make_jobs(["needle"], inputs, [320], 1)
    engine = TransformersEngine(model, tokenizer, "tq4")

    def found():
        return [outcome["values"]["score"][0] for outcome in job.run(engine, [0, 1])]

    def ruined(forward, query, key, value, cache, *arguments, **options):
        cache.pages.zero_()
        return attend(forward, query, key, value, cache, *arguments, **options)

    assert found() == [1, 1]
    attend = tq_kernels.ForwardPass.attend
    monkeypatch.setattr(tq_kernels.ForwardPass, "attend", ruined)
    assert found() == [0, 0]
