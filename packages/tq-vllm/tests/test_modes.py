from unittest import mock

import pytest
import torch
from driving import ON_GPU, distance, generate, layers, tokens
from families import FAMILIES
from transformers import AutoModelForCausalLM


def test_off_is_vllm_alone(engine, tiny, reference):
    with engine(tiny, {"mode": "off"}) as llm:
        assert len(layers(llm)) == 2
        assert distance(generate(llm, [tokens(300, 0)], steps=2)[0], reference) < 1e-3


@pytest.mark.parametrize("family", ["mla", "shared-kv"])
def test_capture_only_is_exact_and_reports_each_layer(engine, save_model, family):
    kind, settings = FAMILIES[family]
    folder, errors = save_model(kind, **settings), {}
    reference = AutoModelForCausalLM.from_pretrained(folder)
    # On a GPU, MLA runs in float16, whose rounding alone gives 1e-3.
    limit = 5e-3 if ON_GPU and family == "mla" else 1e-3
    for preset in "tq4", "tq2":
        with engine(folder, {"mode": "capture_only"}, kv_cache_dtype=preset) as llm:
            for request in generate(llm, [tokens(400, 0), tokens(300, 1)], steps=4):
                assert distance(request, reference) < limit
            (report,) = llm.collective_rpc("turboquant_report")
        assert [layer["tokens"] for layer in report.values()] == [6] * len(reference.model.layers)
        errors[preset] = torch.tensor([layer["error"] for layer in report.values()])
    assert ((errors["tq4"] > 0.005) & (errors["tq4"] < 0.2)).all()
    assert errors["tq2"].mean() > 2 * errors["tq4"].mean()


def test_capture_only_reports_the_error_that_hybrid_makes(engine, tiny):
    outputs = []
    for mode in "hybrid", "capture_only":
        with engine(tiny, {"mode": mode}) as llm:
            # The first layer has the same input in both modes.
            (projection,) = llm.apply_model(lambda m: m.model.layers[0].self_attn.o_proj)
            with mock.patch.object(projection, "forward", wraps=projection.forward) as spy:
                generate(llm, [tokens(400, 0)], steps=2)
            outputs.append(spy.call_args.args[0])
            (report,) = llm.collective_rpc("turboquant_report")
    compressed, exact = outputs
    error = float((compressed - exact).norm() / exact.norm())
    assert report[0]["error"] == pytest.approx(error, 1e-3)
