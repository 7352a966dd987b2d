"""More than one process. On a GPU machine these need two GPUs."""

import pytest
import torch
from driving import QUANTIZATION, distance, distributions, generate, tokens

from tq_cache import Profile

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")


def statistics(folder):
    (path,) = folder.glob("*.safetensors")
    return Profile.load(path).layers


@pytest.mark.parametrize("sharding", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_compute_what_one_does(engine, tiny, reference, tmp_path, monkeypatch, sharding):
    requests = []
    for ranks in 1, 2:
        monkeypatch.setenv("TQ_CACHE_DIR", str(tmp_path / str(ranks)))
        with engine(tiny, kv_cache_dtype="tq3.5", **{sharding: ranks}) as llm:
            requests += generate(llm, [tokens(400, 0)], steps=3)
    alone, shared = requests
    assert distance(shared, reference) < QUANTIZATION
    apart = (distributions(alone) - distributions(shared)).square().mean().sqrt()
    assert apart < 0.4 * distance(shared, reference)
    one, two = statistics(tmp_path / "1"), statistics(tmp_path / "2")
    assert one.keys() == two.keys()
    for number in one:
        for whole, joined in zip(one[number], two[number], strict=True):
            for name, tensor in vars(whole).items():
                assert (getattr(joined, name) - tensor).norm() < 1e-3 * tensor.norm()
