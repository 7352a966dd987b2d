"""Each family through the real engine, against transformers."""

import json
from pathlib import Path

import pytest
import torch
from driving import (
    QUANTIZATION,
    VOCABULARY,
    assert_no_leak,
    distance,
    distributions,
    generate,
    ruin_pages,
    tokens,
)
from families import FAMILIES
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
    Qwen2VLConfig,
    Qwen2VLForConditionalGeneration,
    Qwen2VLImageProcessor,
    Qwen2VLProcessor,
    Qwen2VLVideoProcessor,
)
from vllm import SamplingParams


def forget_sinks(model):
    for layer in model.model.layers:
        layer.self_attn.sinks.data.fill_(-100)


def forget_cap(model):
    for layer in model.model.layers:
        layer.self_attn.attn_logit_softcapping = None


def forget_window(model):
    model.config.sliding_window = None


WITHOUT_THE_FEATURE = {
    "learned-sinks": forget_sinks,
    "soft-cap": forget_cap,
    "sliding": forget_window,
}


def check_against(reference, llm):
    """Chunked prefill beside a decode, a prefix hit, and that wrong pages would be noticed."""
    long, short = generate(llm, [tokens(420, 0), tokens(9, 1)], steps=3)
    assert distance(short, reference) < 5e-3
    assert distance(long, reference) < QUANTIZATION
    (hit,) = generate(llm, [tokens(420, 0)], steps=2)
    assert hit.num_cached_tokens >= 256
    assert distance(hit, reference) < QUANTIZATION
    ruin_pages(llm)
    assert distance(generate(llm, [tokens(420, 0)], steps=2)[0], reference) > 2 * QUANTIZATION
    assert_no_leak(llm)
    return long


@pytest.mark.parametrize("family", FAMILIES)
def test_family(engine, save_model, family):
    kind, settings = FAMILIES[family]
    folder = save_model(kind, **settings)
    reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    dtype = "float16" if family == "gated-delta-net" else "float32"
    with engine(folder, dtype=dtype, long_prefill_token_threshold=150) as llm:
        request = check_against(reference, llm)
    if family in WITHOUT_THE_FEATURE:
        WITHOUT_THE_FEATURE[family](reference)
        assert distance(request, reference) > 2 * QUANTIZATION


def test_awq_weights(engine, save_model):
    folder = Path(save_model())
    reference = AutoModelForCausalLM.from_pretrained(folder)
    weights = load_file(folder / "model.safetensors")

    def pack(codes):
        interleaved = codes.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return (interleaved << 4 * torch.arange(8)).sum(-1).to(torch.int32)

    for name, linear in reference.model.named_modules(prefix="model"):
        if isinstance(linear, torch.nn.Linear):
            groups = weights.pop(f"{name}.weight").T.unflatten(0, (-1, 64))
            scales = (groups.abs().amax(1, keepdim=True) / 7).half()
            levels = (groups / scales).round().long()
            linear.weight.data = (levels * scales.float()).flatten(0, 1).T
            weights[f"{name}.qweight"] = pack(levels.flatten(0, 1) + 8).contiguous()
            weights[f"{name}.qzeros"] = pack(torch.full(scales[:, 0].shape, 8))
            weights[f"{name}.scales"] = scales[:, 0].contiguous()
    save_file(weights, folder / "model.safetensors")
    awq = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 64,
        "zero_point": True,
        "version": "gemm",
    }
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": awq}))
    with engine(str(folder), dtype="float16") as llm:
        check_against(reference, llm)


def test_an_image_under_multimodal_rope_is_read_from_pages(engine, tmp_path):
    marks = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    words = marks + [chr(i) for i in range(len(marks), VOCABULARY)]
    backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.FixedLength(1)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=marks)
    pixels = {"min_pixels": 28 * 28, "max_pixels": 224 * 224}
    processor = Qwen2VLProcessor(
        Qwen2VLImageProcessor(**pixels), tokenizer, Qwen2VLVideoProcessor(**pixels)
    )
    config = Qwen2VLConfig(
        text_config={
            "vocab_size": VOCABULARY,
            "hidden_size": 128,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "max_position_embeddings": 1024,
            "initializer_range": 0.1,
            "bos_token_id": 8,
            "eos_token_id": 8,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 100,
                "mrope_section": [8, 12, 12],
            },
        },
        vision_config={
            "depth": 1,
            "embed_dim": 32,
            "num_heads": 2,
            "hidden_size": 128,
            "initializer_range": 0.1,
        },
        vision_start_token_id=0,
        image_token_id=1,
        vision_end_token_id=2,
        video_token_id=3,
    )
    torch.manual_seed(0)
    reference = Qwen2VLForConditionalGeneration(config).eval()
    reference.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    seen, other = (
        Image.fromarray(torch.randint(256, (224, 224, 3), dtype=torch.uint8).numpy()) for _ in "ab"
    )
    prompt = "".join([*marks[:3], *(words[max(t, 4)] for t in tokens(100, 0))])
    limits = {"limit_mm_per_prompt": {"image": 1, "video": 0}, "max_num_batched_tokens": 128}
    with engine(str(tmp_path), skip_tokenizer_init=False, **limits) as llm:
        (request,) = llm.generate(
            {"prompt": prompt, "multi_modal_data": {"image": seen}},
            SamplingParams(max_tokens=1, logprobs=VOCABULARY),
        )

    @torch.no_grad()
    def distance_given(image):
        logits = reference(**processor(text=prompt, images=image, return_tensors="pt")).logits
        return (logits[0, -1].log_softmax(-1) - distributions(request)).square().mean().sqrt()

    assert 1e-3 < distance_given(seen) < QUANTIZATION
    assert distance_given(other) > 2 * QUANTIZATION
