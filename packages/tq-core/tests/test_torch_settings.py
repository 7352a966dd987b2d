"""Autocast and torch's default dtype and device must not change a result."""

import contextlib

import pytest
import torch

from tq_core import (
    GroupQuantizer,
    OutlierSplit,
    Segment,
    Statistics,
    TurboQuantMSE,
    TurboQuantProd,
    fit_codec,
)
from tq_core.baselines import GroupCodec, ProdCodec


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "float64": lambda: default_dtype(torch.float64),
    "meta": lambda: torch.device("meta"),
}


def quantizer_results(x):
    for quantizer in (
        TurboQuantMSE(32, 3, unbiased=True),
        TurboQuantMSE(32, 4, rotation="fast"),
        TurboQuantProd(32, 3),
        OutlierSplit.fit(x, 2.5),
        GroupQuantizer(32, 4, 16),
    ):
        codes = quantizer.quantize(x)
        yield from (codes.packed, codes.scales, quantizer.dequantize(codes))
        yield from (quantizer.inner_product(x, codes), *quantizer.search(x, codes, 3))


def codec_results(x):
    statistics = Statistics.pool(
        [Statistics.measure(x[None], x[None, :32].diag_embed().sum(1).abs())]
    )
    for codec in (
        fit_codec(statistics, [Segment(32, 3)]),
        ProdCodec.fit(statistics, [Segment(32, 3)], seed=0),
        GroupCodec.fit(statistics, bits=2, group_size=16),
    ):
        codes, scales = codec.encode(x[None])
        yield from (codes, scales, codec.decode(codes, scales))


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("results", [quantizer_results, codec_results])
def test_results_are_identical(results, setting):
    x = torch.randn(100, 32, generator=torch.Generator().manual_seed(0))
    with SETTINGS[setting]():
        found = list(results(x))
    torch.testing.assert_close(found, list(results(x)), atol=0, rtol=0)
