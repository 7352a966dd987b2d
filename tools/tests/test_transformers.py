"""The transformers cache on the compiled kernels, which encode a step after its last layer."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from emulated_gpu import emulated_kernels
from tq_cache.hf import TurboQuantCache


def test_it_computes_what_it_does_on_the_cpu_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("TQ_CACHE_DIR", str(tmp_path))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    config = AutoConfig.for_model("llama", vocab_size=256, initializer_range=0.2, **sizes, **heads)
    torch.manual_seed(0)
    model, ids = AutoModelForCausalLM.from_config(config).eval(), torch.randint(256, (2, 68))

    @torch.no_grad()
    def decoded(cache):
        """With a window of 1, every step reads the last one's token from a page."""
        model(ids[:, :62], cache=cache)
        return torch.cat([model(ids[:, [i]], cache=cache).logits for i in range(62, 68)], 1)

    caches = [TurboQuantCache(model, window=1) for _ in range(2)]
    exact, on_cpu = model(ids).logits[:, 62:], decoded(caches[0])
    with emulated_kernels() as driver:
        before = driver.launches
        on_gpu = decoded(caches[1])
    # A pass plans once and encodes once. A chunk's layer stores in a fourth launch.
    assert driver.launches - before == (2 + 2 * 4) + 6 * (2 + 2 * 3)
    assert (on_gpu - on_cpu).norm() < 0.5 * (on_cpu - exact).norm()
