"""A filled cache is saved or pickled, and goes on elsewhere as it would have here."""

import copy
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from driving import error, feed, ruin

from tq_cache.hf import TurboQuantCache
from tq_core.storage import FileFormat

STORED = Path(__file__).with_name("cache-v1")


def through_a_file(cache, model, folder):
    cache.save(folder / "cache.safetensors")
    return TurboQuantCache.load(folder / "cache.safetensors", model)


def through_pickle(cache, model, folder):
    return pickle.loads(pickle.dumps(cache))


def through_torch_save(cache, model, folder):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("carry", [through_a_file, through_pickle, through_torch_save])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3", {"preset": "tq2.5", "window": 16, "skip_layers": [0]}),
        ("qwen3", {"preset": "prod-k3v2"}),
        ("gemma2", {}),
        ("gemma2", {"skip_layers": [0]}),
        ("deepseek_v3", {}),
        ("qwen3_5_text", {}),
        ("falcon_h1", {}),
    ],
)
def test_a_copy_gives_the_same_logits(make_family, ids, tmp_path, carry, kind, options):
    model, ids = make_family(kind), ids[:2]
    cache, other, mask = (
        TurboQuantCache(model, **options),
        copy.deepcopy(model),
        torch.ones_like(ids),
    )
    mask[1, :30] = 0
    feed(model, cache, ids[:, :390], 195, mask)
    carried = carry(cache, other, tmp_path)
    assert (carried.preset, carried.get_seq_length()) == (cache.preset, 390)
    for part in ids[:, 390:391], ids[:, 391:]:
        assert torch.equal(
            feed(other, carried, part, mask=mask), feed(model, cache, part, mask=mask)
        )


@pytest.mark.parametrize("length", [0, 1, 400])
def test_empty_cropped_and_widened_caches_are_saved(make_model, ids, tmp_path, length):
    model = make_model(max_position_embeddings=256)
    cache = TurboQuantCache(model)
    if length:
        cache.activate_past_recording()
        feed(model, cache, ids[:, :length])
        cache.crop(-(length // 4 * 3))
    loaded = through_a_file(cache, model, tmp_path)
    assert torch.equal(feed(model, loaded, ids[:, :3]), feed(model, cache, ids[:, :3]))


def test_another_process_continues_from_a_file_and_from_a_pickle(model, ids, tmp_path):
    cache = TurboQuantCache(model)
    feed(model, cache, ids[:, :-1])
    cache.save(tmp_path / "cache.safetensors")
    torch.save((model, cache, ids[:, -1:]), tmp_path / "pickled")
    script = """
import torch
from driving import feed
model, pickled, ids = torch.load("pickled", weights_only=False)
first = feed(model, pickled, ids)
torch.save([first, feed(model, type(pickled).load("cache.safetensors", model), ids)], "logits")
"""
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    torch.testing.assert_close(
        torch.load(tmp_path / "logits"), [feed(model, cache, ids[:, -1:])] * 2
    )


def test_another_model_or_profile_is_refused(make_model, model, ids, tmp_path):
    class Tokenizer:
        def encode(self, text, **_):
            return list(text.encode())

    cache, path = TurboQuantCache(model, tokenizer=Tokenizer()), tmp_path / "cache"
    feed(model, cache, ids)
    cache.save(path)
    cache.profile.save(tmp_path / "profile")
    with pytest.raises(ValueError, match=r"not this model's cache.*other weights"):
        TurboQuantCache.load(path, make_model(seed=1))
    with pytest.raises(ValueError, match="compressed with another profile"):
        TurboQuantCache.load(path, model)
    with pytest.raises(ValueError, match="not a TurboQuant cache file"):
        TurboQuantCache.load(tmp_path / "profile", model)
    loaded = TurboQuantCache.load(path, model, profile=tmp_path / "profile")
    with pytest.raises(ValueError, match=r"not this model's.*other weights"):
        feed(make_model(seed=1), pickle.loads(pickle.dumps(loaded)), ids[:, :1])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda header, _: header["stores"]["0"].update(lengths=[400, 400, 10**6]),
        lambda header, _: header["stores"]["0"].update(lengths=[400]),
        lambda _, tensors: tensors.pop("1.pages"),
        lambda _, tensors: tensors.update({"1.recent": tensors["1.recent"][..., :16]}),
    ],
)
def test_tensors_that_do_not_fit_the_header_never_reach_a_kernel(model, ids, tmp_path, spoil):
    cache, path, files = TurboQuantCache(model), tmp_path / "cache", FileFormat("cache", 1)
    feed(model, cache, ids)
    cache.save(path)
    spoil(*(parts := files.read(path)))
    files.write(path, *parts)
    with pytest.raises(ValueError, match="does not fit its own header"):
        TurboQuantCache.load(path, model)


def stored_model_and_inputs(make_model):
    """From NumPy's frozen random stream. The stored cache holds all but the last column."""
    model = make_model(num_key_value_heads=1, head_dim=16)
    random = np.random.RandomState(0)
    for name, weight in sorted(model.named_parameters()):
        if "norm" not in name:
            weight.copy_(torch.from_numpy(random.normal(0, 0.1, weight.shape)))
    ids = torch.from_numpy(random.randint(1, 256, (2, 121))).to(model.device)
    mask = torch.ones_like(ids)
    mask[1, :9] = 0
    return model, ids, mask


def test_format_version_1_still_opens(make_model):
    model, ids, mask = stored_model_and_inputs(make_model)
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    exact = model(ids, attention_mask=mask, position_ids=positions).logits[:, -1:]
    intact, ruined = (
        TurboQuantCache.load(
            STORED / "cache.safetensors", model, profile=STORED / "profile.safetensors"
        )
        for _ in range(2)
    )
    ruin(ruined)
    assert (intact.preset.name, intact.preset.skip_layers) == ("tq3.5", (1,))
    assert error(feed(model, intact, ids[:, -1:], mask=mask), exact) < 0.1
    assert error(feed(model, ruined, ids[:, -1:], mask=mask), exact) > 0.3
