"""RULER and LongBench, on small files in their real formats."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tq_eval.inputs import load_model, load_tokenizer, read_text
from tq_eval.quality.tasks.job import TaskInputs
from tq_eval.quality.tasks.registry import make_jobs

lm_eval = pytest.importorskip("lm_eval", reason="needs the tasks extra")

PORTS = [f"Ship {n} sails from pier {n * 7} with a cargo of salt and rope. " * 4 for n in range(60)]


def longbench_row(subset, **fields):
    row = {"input": "Where is the lamp?", "context": "The lamp is in the old mill. " * 400}
    row |= {"answers": ["the old mill"], "length": 2800, "dataset": subset, "language": "en"}
    return json.dumps(row | {"all_classes": None, "_id": "0"} | fields, ensure_ascii=False) + "\n"


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "files"
    (folder / "data").mkdir(parents=True)
    asked = {"question": "Which cargo?", "answers": [{"text": "salt", "answer_start": 40}]}
    paragraphs = [{"context": port, "qas": [asked | {"is_impossible": False}]} for port in PORTS]
    files = {
        "PaulGrahamEssays.json": {"text": read_text(None, 1000)},
        "squad.json": {"version": "v2.0", "data": [{"title": "Ships", "paragraphs": paragraphs}]},
        "hotpotqa.json": [
            {"question": "Which cargo?", "answer": "salt", "context": [["Ships", [port]]]}
            for port in PORTS
        ],
    }
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents), encoding="utf-8")
    classes = {"answers": ["Location"], "all_classes": ["Location", "Number"]}
    (folder / "data/hotpotqa.jsonl").write_text(longbench_row("hotpotqa") * 2, encoding="utf-8")
    (folder / "data/trec.jsonl").write_text(longbench_row("trec", **classes), encoding="utf-8")
    return folder


@pytest.fixture
def inputs(chatty, data, tmp_path):
    return TaskInputs(load_tokenizer(chatty), 2048, "", tmp_path, data=data)


def ask(job, inputs, reply):
    """The job's outcome and prompt, when the model gives that reply."""
    prompts = []

    def answer(context, questions, max_tokens, stop):
        assert len(context) + len(questions[0]) + max_tokens <= job.max_tokens <= inputs.limit
        prompts.append(inputs.tokenizer.decode(context + questions[0]))
        yield reply

    return next(job.run(SimpleNamespace(answer=answer), [0])), prompts[0]


def test_every_ruler_task_fits_the_model_and_scores_only_the_right_answer(inputs):
    jobs = make_jobs(["ruler"], inputs, [2048], 1)
    assert len({job.task for job in jobs}) == len(jobs) == 13
    for job in jobs:
        wrong, prompt = ask(job, inputs, "I do not know")
        assert wrong["values"]["score"] == [0]
        assert ask(job, inputs, wrong["expected"])[0]["values"]["score"] == [1]
        assert all(part in prompt for part in wrong["expected"].split(" | "))
        assert re.search(r"<\|im_start\|>assistant\n(The special magic|Answer)", prompt)
        assert len(inputs.encode(prompt)) > 1024


def test_ruler_samples_do_not_depend_on_how_many_are_made(inputs):
    tasks = ["niah_multikey_1", "ruler_cwe", "ruler_vt"]
    one, two = ([job.ids for job in make_jobs(tasks, inputs, [1024], n)] for n in (1, 2))
    assert one == two[::2] != two[1::2]


def test_longbench_keeps_its_prompts_metrics_and_truncation(inputs):
    qa, classes = make_jobs(["longbench_hotpotqa", "longbench_trec"], inputs, [512], 1)
    outcome, prompt = ask(qa, inputs, "A mill.")
    assert outcome["values"]["score"] == [pytest.approx(2 / 3)]
    assert "user\nAnswer the question based on the given passages." in prompt
    assert "Question: Where is the lamp?\nAnswer:<|im_end|>" in prompt
    outcome, prompt = ask(classes, inputs, "Location")
    assert outcome["values"]["score"] == [1]
    assert prompt.startswith("Please determine the type")


def test_without_a_folder_longbench_comes_from_the_hub(inputs, monkeypatch):
    import datasets

    def load_dataset(path, name):
        assert (path.rpartition("/")[2], name) == ("LongBench", "qasper")
        row = {"context": "From the hub.", "question": "Whence?", "answers": ["hub"]}
        return {"test": datasets.Dataset.from_list([row])}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    hub = TaskInputs(inputs.tokenizer, 2048, "", inputs.scratch)
    (job,) = make_jobs(["longbench_qasper"], hub, [], 1)
    assert "From the hub." in ask(job, hub, "hub")[1]


def test_both_suites_run_through_the_command(evaluate, chatty, data):
    tasks = "--task", "ruler_vt", "--task", "longbench_hotpotqa", "--length", "1k"
    samples = evaluate(*tasks, "--samples", 1, "--data", data, model=chatty)
    assert [(sample.cache, sample.task) for sample in samples] == [
        (cache, task) for cache in ("exact", "fp8", "tq4") for task in tasks[1:4:2]
    ]
    assert all(sample.answer for sample in samples)


def test_a_data_file_saved_on_windows_gives_the_same_samples(inputs, data):
    path, rows = data / "data/hotpotqa.jsonl", longbench_row("hotpotqa", input="Où\u2028est?") * 2
    found = []
    for encoding, newline in ("utf-8", "\n"), ("utf-8-sig", "\r\n"):
        path.write_text(rows + "\n", encoding=encoding, newline=newline)
        found.append([job.ids for job in make_jobs(["longbench_hotpotqa"], inputs, [], 5)])
    assert found[0] == found[1]
    assert len(found[0]) == 2


@pytest.mark.parametrize(
    ("task", "name", "contents", "message"),
    [
        ("longbench_qasper", "other", "", "there is no qasper.jsonl in"),
        ("longbench_qasper", "qasper.jsonl", "\n{", "line 2 is not valid JSON"),
        ("longbench_qasper", "qasper.jsonl", '{"input": ""}', "line 1: 'context' must be a str"),
        ("ruler_qa_squad", "squad.json", "[]", "not in its data set's format"),
        ("niah_single_2", "PaulGrahamEssays.json", "[]", 'essays under "text"'),
        ("niah_single_2", "PaulGrahamEssays.json", '{"text": "Too short."}', "have only 2 words"),
    ],
)
def test_bad_data_gets_a_message(refusal, chatty, data, task, name, contents, message):
    Path(data, name).write_text(contents, encoding="utf-8")
    assert message in refusal("eval", "--model", chatty, "--task", task, "--data", data)


def test_the_registered_model_starts_each_request_afresh_and_scores_like_one_pass(tiny):
    import tq_eval.harness  # noqa: F401

    registered = lm_eval.api.registry.get_model("turboquant")
    compressed = registered.create_from_arg_obj({"pretrained": tiny}, {"batch_size": 4})
    prompts = [SimpleNamespace(args=(text, {"max_gen_toks": 8})) for text in PORTS[:2] * 2]
    answers = compressed.generate_until(prompts)
    assert answers[:2] == answers[2:]

    model, tokenizer = load_model(tiny)
    ids = torch.tensor([tokenizer.encode(PORTS[0] + "Aye")], device=model.device)
    expected = model(ids).logits[0, -5:-1].log_softmax(-1)[range(4), ids[0, -4:]].sum().item()
    request = [SimpleNamespace(args=(PORTS[0], "Aye"))]
    assert registered(tiny, "exact").loglikelihood(request)[0][0] == pytest.approx(expected)
    assert 1e-4 < abs(compressed.loglikelihood(request)[0][0] - expected) < 1


def test_a_rolling_likelihood_predicts_every_token_once(chatty):
    from tq_eval.harness import TurboQuantLM

    def predict(context, continuation):
        assert len(context) + len(continuation) <= 16
        return SimpleNamespace(log_probs=-torch.ones(len(continuation), len(tokenizer)))

    tokenizer = load_tokenizer(chatty)
    model = TurboQuantLM.on(SimpleNamespace(predict=predict), tokenizer, 16)
    total = model.loglikelihood_rolling([SimpleNamespace(args=(PORTS[0],))])
    assert total == [-len(tokenizer.encode(PORTS[0]))]
