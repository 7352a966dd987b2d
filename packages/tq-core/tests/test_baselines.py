import pytest
import torch

from tq_core import OutlierSplit, Segment, Statistics
from tq_core.baselines import ProdCodec


def test_the_prod_codec_errs_as_the_outlier_split_does_and_is_unbiased():
    x = torch.randn(2, 2000, 128, generator=torch.Generator().manual_seed(0))
    x[0, :, ::2] *= 10
    x[1, :, 64:] *= 10
    statistics = Statistics.measure(x, torch.eye(128).repeat(2, 1, 1))
    codec = ProdCodec.fit(statistics, [Segment(64, 4), Segment(64, 3)], seed=0)
    for head, restored in zip(x, codec.decode(*codec.encode(x)), strict=True):
        split = OutlierSplit.fit(head, 3.5)
        expected = (split.dequantize(split.quantize(head)) - head).norm()
        assert ((restored - head).norm() / expected).item() == pytest.approx(1, rel=0.03)
        assert ((restored * head).sum() / head.square().sum()).item() == pytest.approx(1, rel=0.003)
