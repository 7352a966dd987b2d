import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tq_eval.engines.base import EngineSetup
from tq_eval.engines.hf import TransformersEngine
from tq_eval.engines.start import engine_starter
from tq_eval.inputs import load_model, load_tokenizer, read_text
from tq_eval.results.file import ResultHeader, read_results, resume

SHORT = "--length", 256, "--scored", 32
NEEDLES = "--task", "needle", "--length", 600, "--needles", 3, "--distractors", 2


def test_fidelity_falls_with_the_bits_and_fp8_is_always_there(tq, tiny):
    presets = "--preset", "tq4", "--preset", "tq2"
    result = tq("eval", "--model", tiny, "--task", "text", *SHORT, *presets, "--json", "out.json")
    assert result.exit_code == 0, result.output
    assert "(simulated)" in result.stdout
    written = json.loads(Path("out.json").read_text())
    rows = {row["cache"]: row for row in written["fidelity"]}
    assert list(rows) == ["exact", "fp8", "tq4", "tq2"]
    assert written["simulated"] == ["fp8"]
    assert [rows[cache]["bits"] for cache in ("exact", "fp8")] == [32, 8]
    assert rows["tq4"]["bits"] - rows["tq2"]["bits"] == pytest.approx(2, abs=0.01)
    assert rows["exact"]["kl"]["mean"] == 0 < rows["tq4"]["kl"]["high"] < rows["tq2"]["kl"]["low"]
    assert rows["exact"]["perplexity_ratio"] == {"mean": 1, "low": 1, "high": 1}
    assert rows["tq2"]["tokens"] == 64


def test_the_exact_perplexity_is_that_of_one_plain_pass(evaluate, tiny):
    exact = evaluate("--task", "text", "--samples", 1, *SHORT)[0]
    model, tokenizer = load_model(tiny)
    ids = torch.tensor(tokenizer.encode(read_text(None, 256))[:256], device=model.device)
    logits = model(ids[None]).logits[0, -33:-1]
    expected = torch.nn.functional.cross_entropy(logits, ids[-32:], reduction="none")
    assert exact.values["nll"] == pytest.approx(expected.tolist(), rel=1e-3)


def test_no_step_holds_both_context_and_question_and_predictions_are_decode_steps(tiny):
    model, tokenizer = load_model(tiny)
    engine, steps = TransformersEngine(model, tokenizer, "tq4"), []
    model.register_forward_pre_hook(lambda _, inputs: steps.append(inputs[0].shape[1]))
    list(engine.answer([5] * 600, [[6] * 40, [7] * 3], max_tokens=0))
    assert steps == [512, 88, 32, 8, 3]
    steps.clear()
    engine.predict([5] * 100, [6, 7, 8])
    assert steps == [99, 1, 1, 1]


def test_questions_that_share_a_context_do_not_see_each_other(tiny):
    context, questions = list(range(3, 250)), [[9, 8, 7], [50] * 40, [100, 60]]
    with engine_starter(EngineSetup(tiny, "transformers", "float32", 512))("tq3") as engine:
        together = list(engine.answer(context, questions, 8))
        assert together == [next(engine.answer(context, [each], 8)) for each in questions]
        assert len(set(together)) == 3
        stop = together[0][2]
        assert next(engine.answer(context, questions, 8, [stop])) == together[0].split(stop)[0]


def test_an_interrupted_run_resumes_without_repeating_or_losing_a_sample(
    tq, evaluate, tiny, monkeypatch
):
    needles = [*NEEDLES, "--samples", 1]
    expected, answers = evaluate(*needles, output="whole.jsonl"), []
    generate = TransformersEngine._generate

    def interrupted(*arguments):
        answers.append(generate(*arguments))
        if len(answers) == 5:  # The second cache is in the middle of its haystack.
            raise KeyboardInterrupt
        return answers[-1]

    monkeypatch.setattr(TransformersEngine, "_generate", interrupted)
    assert tq("eval", "--model", tiny, *needles, "--output", "results.jsonl").exit_code == 130
    with Path("results.jsonl").open("ab") as file:
        file.write('{"kind": "sample", "answer": "é'.encode()[:-1])
    assert evaluate(*needles) == expected
    assert len(answers) == len(expected) + 1 == 10


def test_a_later_run_adds_presets_and_samples_to_the_same_file(evaluate):
    first = evaluate(*SHORT, "--task", "text", "--samples", 1)
    grown = evaluate(*SHORT, "--preset", "tq4", "--preset", "tq2")
    assert grown[: len(first)] == first
    fresh = evaluate(*SHORT, "--preset", "tq4", "--preset", "tq2", output="fresh.jsonl")
    assert sorted(map(repr, grown)) == sorted(map(repr, fresh))
    assert len(grown) == 2 * 2 * 4


def test_other_settings_get_another_file_or_a_refusal(tq, refusal, tiny):
    command = "eval", "--model", tiny, "--task", "text", "--samples", 1, *SHORT
    for seed in 0, 1, 0:
        assert tq(*command, "--seed", seed).exit_code == 0
    first, _ = Path("tq-results").iterdir()
    before = first.read_bytes()
    assert "holds results with" in refusal(*command, "--seed", 2, "--output", first)
    assert first.read_bytes() == before


@pytest.mark.parametrize("contents", [b"my notes\nand more", b"{}\n", b"\xff\xfe", b"one line"])
def test_a_file_of_something_else_is_left_alone(refusal, tiny, contents):
    Path("notes").write_bytes(contents)
    assert "notes is not" in refusal("eval", "--model", tiny, *SHORT, "--output", "notes")
    assert Path("notes").read_bytes() == contents


def test_two_runs_cannot_share_a_file(refusal, tiny):
    with resume(Path("busy"), ResultHeader(model="m", engine="vllm", settings={})):
        assert "another run" in refusal("eval", "--model", tiny, *SHORT, "--output", "busy")


def test_a_result_file_saved_by_an_editor_resumes(evaluate):
    first, path = evaluate(*SHORT, "--task", "text", "--samples", 1), Path("results.jsonl")
    path.write_text(path.read_text("utf-8").rstrip(), "utf-8-sig", newline="\r\n")
    assert read_results(path).entries[1:] == first
    assert len(evaluate(*SHORT, "--task", "text")) == 2 * len(first)


def test_a_cache_that_fails_does_not_stop_the_others(tq, tiny, monkeypatch):
    predict = TransformersEngine.predict

    def broken_at_3_bits(engine, *arguments):
        found = predict(engine, *arguments)
        return (
            found._replace(log_probs=found[0] * math.nan) if engine._cache_name == "tq3" else found
        )

    monkeypatch.setattr(TransformersEngine, "predict", broken_at_3_bits)
    presets = "--preset", "tq3", "--preset", "tq2"
    result = tq("eval", "--model", tiny, *SHORT, "--task", "text", "--samples", 1, *presets)
    assert result.exit_code == 1
    assert "tq3 failed: the model's predictions hold NaN" in result.stderr
    assert "tq2" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task", "needles"], "unknown task 'needles'"),
        (["--preset", "tq9"], "unknown preset 'tq9'"),
        (["--length", "200k"], "from 256 to 2048 for this model, not 204800"),
        (["--length", "4,096"], "not a number of tokens"),
        (["--length", 256, "--scored", 200], "at least twice"),
        (["--samples", 5000], "give a longer --text"),
        (["--task", "needle", "--length", 256], "do not fit"),
        (["--engine-args", "{a"], "not valid JSON"),
        (["--engine-args", '{"a": 1}'], "for the vllm engine only"),
        (["--json", "missing/out.json"], "folder missing is missing"),
        (["--json", "same", "--output", "same"], "would be overwritten"),
        (["--model", "./nowhere"], "no such folder"),
    ],
)
def test_bad_input_gets_a_message_before_any_file_is_made(refusal, tiny, arguments, message):
    assert message in refusal("eval", "--model", tiny, *arguments)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma2", {"sliding_window": 150}),
        ("deepseek_v3", {"kv_lora_rank": 64, "q_lora_rank": 32, "num_key_value_heads": 2}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_sliding_latent_and_hybrid_models_have_all_three_caches(evaluate, tiny, kind, settings):
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model(kind, **sizes | heads | settings)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained("model")
    load_tokenizer(tiny).save_pretrained("model")
    samples = evaluate(*NEEDLES, "--task", "text", "--scored", 32, "--samples", 1, model="model")
    exact, fp8, tq4 = (sample for sample in samples if sample.task == "text")
    assert sum(exact.values["kl"]) == 0 < min(sum(fp8.values["kl"]), sum(tq4.values["kl"]))
    assert exact.bits == 32 > 2 * max(fp8.bits, tq4.bits)
    assert (fp8.bits > 8) == (kind == "lfm2"), "recurrent states count, and are not narrowed"
    assert len(samples) == 3 * 4


def test_help_imports_nothing_heavy():
    code = "import sys, tq_eval.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "matplotlib", "vllm"} & set(loaded)
