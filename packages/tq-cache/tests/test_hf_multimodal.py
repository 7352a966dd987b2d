"""Prompts with an image, through the whole vision-language model."""

import pytest
import torch
from driving import DEVICE, EVERYTHING, error, feed, ruin, using
from families import FAMILIES, TINY
from transformers import AutoConfig, AutoModelForImageTextToText

from tq_cache.hf import TurboQuantCache

IMAGE, START, END = 255, 254, 253
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 2}


def build(kind, text, vision, **settings):
    text = TINY | {"max_position_embeddings": 512} | text
    config = AutoConfig.for_model(
        kind, text_config=text, vision_config=_TOWER | vision, initializer_range=0.1, **settings
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    return model.to(DEVICE).eval().requires_grad_(False)


def prompts(ids):
    """Two rows, one of them padded, each with an image of 16 tokens."""
    ids = ids[:2, :380] % 250 + 1
    ids[:, 229], ids[:, 230:246], ids[:, 246] = START, IMAGE, END
    mask = torch.ones_like(ids)
    mask[1, :70] = 0
    return {"input_ids": ids, "attention_mask": mask}, (ids == IMAGE).long()


def qwen(kind, ids, **vision):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    model = build(
        kind,
        {"rope_parameters": rope, "hidden_size": 128},
        {"depth": 1, "num_heads": 2, "out_hidden_size": 128, **vision},
        image_token_id=IMAGE,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )
    inputs, types = prompts(ids)
    return model, inputs | {
        "mm_token_type_ids": types,
        "pixel_values": torch.randn(2 * 64, 24).to(DEVICE),
        "image_grid_thw": ids.new_tensor([[1, 8, 8]] * 2),
    }


def qwen_2_5(ids):
    return qwen("qwen2_5_vl", ids, fullatt_block_indexes=[0])


def qwen_3(ids):
    return qwen("qwen3_vl", ids, deepstack_visual_indexes=[0], num_position_embeddings=16)


def gemma_3(ids):
    vision = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
    model = build(
        "gemma3", FAMILIES["gemma3_text"], vision, mm_tokens_per_image=16, image_token_index=IMAGE
    )
    model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.2)
    inputs, types = prompts(ids)
    pixels = torch.randn(2, 3, 8, 8).to(DEVICE)
    return model, inputs | {"token_type_ids": types, "pixel_values": pixels}


@pytest.mark.parametrize("make", [qwen_2_5, qwen_3, gemma_3])
def test_generation_from_an_image(make, ids):
    model, inputs = make(ids)
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(**inputs, **options)

    def run(cache, each_step=lambda cache: None):
        def follow(so_far, scores):
            each_step(cache)
            chosen = expected.sequences[:, so_far.shape[1], None]
            return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0)

        result = model.generate(
            **inputs, **options, **using(model, cache), logits_processor=[follow]
        )
        return error(torch.stack(result.logits[1:]), torch.stack(expected.logits[1:]))

    assert run(TurboQuantCache(model, window=EVERYTHING)) < 1e-4
    assert 0.002 < (found := run(TurboQuantCache(model))) < 0.2
    assert run(TurboQuantCache(model), ruin) > 4 * found


def test_gemma_3_takes_text_at_any_time_but_an_image_only_at_first(ids):
    model, inputs = gemma_3(ids)
    cache, text = TurboQuantCache(model), ids[:2] % 250
    exact = model(text).logits[:, 300:]
    feed(model, cache, text[:, :300])
    types = torch.cat([torch.zeros_like(text[:, :300]), inputs["token_type_ids"]], 1)
    later = {"pixel_values": inputs["pixel_values"], "token_type_ids": types}
    with pytest.raises(ValueError, match="whole prompt to a new cache"):
        model(inputs["input_ids"], **later, **using(model, cache))
    found = model(text[:, 300:], token_type_ids=torch.zeros_like(text), **using(model, cache))
    assert error(found.logits, exact) < 0.15
