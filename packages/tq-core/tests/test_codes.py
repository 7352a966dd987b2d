from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tq_core import Codes, Quantizer, TurboQuantMSE
from tq_core.storage import FileFormat

STORED = Path(__file__).with_name("codes-v1")
NAMES = ["mse-qr", "unbiased-fast", "mse-8-bit", "prod", "split", "groups"]


@pytest.fixture
def codes():
    return TurboQuantMSE(20, 3).quantize(np.random.RandomState(0).randn(4, 5, 20))


@pytest.mark.parametrize("name", NAMES)
def test_format_version_1_decodes_as_it_did_when_it_was_written(name):
    codes = Codes.load(STORED / f"{name}.safetensors")
    expected = torch.from_numpy(np.load(STORED / "decoded.npy")[NAMES.index(name)])
    torch.testing.assert_close(Quantizer.of(codes).dequantize(codes), expected)


@pytest.mark.parametrize("index", [..., 1, (slice(None), 2), (0, 0), slice(0), [3, 1]])
def test_any_slice_saves_loads_and_decodes(codes, tmp_path, index):
    codes[index].save(tmp_path / "codes")
    loaded, quantizer = Codes.load(tmp_path / "codes"), Quantizer.of(codes)
    torch.testing.assert_close(quantizer.dequantize(loaded), quantizer.dequantize(codes)[index])


def test_batches_join_only_if_they_share_a_quantizer(codes):
    assert torch.equal(Codes.cat([codes[:1], codes[1:]]).packed, codes.packed)
    with pytest.raises(ValueError, match="same quantizer"):
        Codes.cat([codes, TurboQuantMSE(20, 3, seed=1).quantize(torch.ones(1, 5, 20))])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b'seed\\": 0', b'seed\\": 1'), "checksum"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"2"'), "format version 2"),
    ],
)
def test_damaged_files_are_refused(codes, tmp_path, damage, message):
    path = tmp_path / "codes"
    codes.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        Codes.load(path)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("scales", lambda x: x.index_fill(0, torch.tensor(1), torch.inf), "NaN or infinity"),
        ("scales", lambda x: x.index_fill(0, torch.tensor(1), torch.nan), "NaN or infinity"),
        ("scales", lambda x: x[:1], "do not fit packed codes"),
        ("scales", lambda x: torch.cat([x, x], -1), "scales a vector, not"),
        ("packed", lambda x: x[..., 1:], "packed bytes"),
        ("packed", lambda x: x.int(), "must be uint8"),
    ],
)
def test_invalid_codes_are_neither_loaded_nor_decoded(tmp_path, name, part, change, message):
    good = Codes.load(STORED / f"{name}.safetensors")
    tensors = {"packed": good.packed, "scales": good.scales}
    tensors[part] = change(tensors[part])
    FileFormat("codes", 1).write(tmp_path / "bad", good.settings, tensors)
    with pytest.raises(ValueError, match=f"bad does not hold valid codes.*{message}"):
        Codes.load(tmp_path / "bad")
    with pytest.raises(ValueError, match=message):
        Quantizer.of(good).dequantize(Codes(**tensors, settings=good.settings))


def test_saving_never_replaces_a_models_weights(codes, tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="would be overwritten"):
        codes.save(path)
    assert safetensors.torch.load_file(path).keys() == {"weight"}
