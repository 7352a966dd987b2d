"""`tq validate` measures the quantizers and the paged store against what theory predicts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from scipy.stats import spearmanr
from torch.nn.functional import normalize

from tq_cache import Preset
from tq_cache.store.codecs import LayerCodecs
from tq_cache.store.sequences import SequenceStore
from tq_core import Quantizer, Segment, Statistics, TurboQuantMSE, TurboQuantProd, fit_codec
from tq_eval.report.terminal import Table, print_tables, track

DIM = 1536
HEAD_DIM = 128
MSE = {1: 0.3634, 2: 0.1175, 3: 0.0345, 4: 0.0095}
"""This is the Lloyd-Max quantizer's squared error on a standard normal, by bits."""
PROD = {bits: math.pi / 2 * MSE.get(bits - 1, 1) for bits in MSE}
"""This is the inner-product error of the paper's Algorithm 2, times the dimension."""
UNBIASED = {bits: error / (1 - error) for bits, error in MSE.items()}
"""This is the inner-product error of Algorithm 1 with the unbiased scale, times the dimension."""


@dataclass(frozen=True)
class Check:
    name: str
    measured: float
    low: float
    high: float
    expected: str

    @property
    def passed(self) -> bool:
        return self.low <= self.measured <= self.high


def _near(name: str, measured: float, expected: float, tolerance: float = 0.03) -> Check:
    low, high = expected * (1 - tolerance), expected * (1 + tolerance)
    return Check(name, measured, low, high, f"{expected:.4g} ± {tolerance:.1%}")


def _between(name: str, measured: float, low: float, high: float) -> Check:
    return Check(name, measured, low, high, f"{low:.3g} to {high:.3g}")


def _unit_vectors(count: int, dim: int, seed: int) -> torch.Tensor:
    return normalize(torch.randn(count, dim, generator=torch.Generator().manual_seed(seed)))


def _correlated(x: torch.Tensor, cosine: float, seed: int) -> torch.Tensor:
    """Returns unit vectors at about the given cosine to the unit vectors `x`."""
    return normalize(
        cosine * x + math.sqrt(1 - cosine**2) * _unit_vectors(len(x), x.shape[1], seed)
    )


def _product_error(quantizer: Quantizer, x: torch.Tensor) -> float:
    queries = _unit_vectors(512, DIM, seed=1)
    estimates = quantizer.inner_product(queries, quantizer.quantize(x))
    return DIM * (estimates - queries @ x.T).square().mean().item()


def distortion() -> Iterator[Check]:
    x, errors = _unit_vectors(512, DIM, seed=0), {}
    for bits in range(1, 9):
        quantizer = TurboQuantMSE(DIM, bits)
        errors[bits] = (
            (quantizer.dequantize(quantizer.quantize(x)) - x).square().sum(1).mean().item()
        )
    for bits, expected in MSE.items():
        yield _near(f"D_mse, {bits} bits", errors[bits], expected)
    # Lloyd-Max meets the upper bound in the limit, so past six bits sampling noise can cross it.
    for bits in range(1, 7):
        bound = math.sqrt(3) * math.pi / 2
        yield _between(
            f"D_mse x 4^b within the bounds, {bits} bits", errors[bits] * 4**bits, 1, bound
        )
    yield _near("D_mse falls per bit by, 5 to 8 bits", (errors[5] / errors[8]) ** (1 / 3), 4)
    for bits in MSE:
        error = _product_error(TurboQuantProd(DIM, bits), x)
        yield _near(f"d D_prod, Algorithm 2, {bits} bits", error, PROD[bits])
        bound = math.sqrt(3) * math.pi**2
        yield _between(f"d D_prod x 4^b within the bounds, {bits} bits", error * 4**bits, 1, bound)
    for bits, expected in UNBIASED.items():
        error = _product_error(TurboQuantMSE(DIM, bits, unbiased=True), x)
        yield _near(f"d D_prod, unbiased scale, {bits} bits", error, expected)


def bias() -> Iterator[Check]:
    x = _unit_vectors(2048, DIM, seed=2)
    queries = _correlated(x, 0.7, seed=3)
    cases: list[tuple[str, Quantizer, float]] = [
        ("Algorithm 1, 1 bit (biased)", TurboQuantMSE(DIM, 1), 2 / math.pi),
        ("Algorithm 2, 1 bits", TurboQuantProd(DIM, 1), 1),
        ("Algorithm 2, 3 bits", TurboQuantProd(DIM, 3), 1),
        ("unbiased scale, 1 bits", TurboQuantMSE(DIM, 1, unbiased=True), 1),
        ("unbiased scale, 3 bits", TurboQuantMSE(DIM, 3, unbiased=True), 1),
    ]
    for name, quantizer, expected in cases:
        ratio = (quantizer.dequantize(quantizer.quantize(x)) * queries).sum() / (x * queries).sum()
        yield _near(f"estimated / true product, {name}", ratio.item(), expected, 0.005)


def ranking() -> Iterator[Check]:
    """Expects the ranking of the true scores plus normal noise of the theoretical variance."""
    keys, queries = _unit_vectors(4096, HEAD_DIM, seed=4), _unit_vectors(1024, HEAD_DIM, seed=5)
    true = queries @ keys.T
    noise = torch.randn(true.shape, generator=torch.Generator().manual_seed(6)) / HEAD_DIM**0.5

    def recall(found: torch.Tensor) -> float:
        return (found[:, :, None] == true.topk(8).indices[:, None]).any(2).float().mean().item()

    for bits in 2, 3, 4:
        quantizer = TurboQuantMSE(HEAD_DIM, bits, unbiased=True)
        codes = quantizer.quantize(keys)
        expected = recall((true + noise * UNBIASED[bits] ** 0.5).topk(8).indices)
        measured = recall(quantizer.search(queries, codes, 8)[1])
        yield _near(f"recall@8 over 4,096 keys, {bits} bits", measured, expected, 0.05)
        pairs = zip(
            true[:32, :2048], quantizer.inner_product(queries[:32], codes[:2048]), strict=True
        )
        measured = sum(float(spearmanr(a.numpy(), b.numpy()).statistic) for a, b in pairs) / 32
        expected = 6 / math.pi * math.asin(0.5 / math.sqrt(1 + UNBIASED[bits]))
        yield _near(f"rank correlation over 2,048 keys, {bits} bits", measured, expected, 0.005)


def needles() -> Iterator[Check]:
    """Retrieves chosen tokens through the paged store and the attention kernel, in every head."""
    length, chunk, heads = 8192, 512, 4
    keys, values = (
        _unit_vectors(length * heads, HEAD_DIM, s).view(length, heads, -1) for s in (7, 8)
    )
    places = {
        f"depth {share:.0%}": [int(share * length)] for share in (0.01, 0.25, 0.5, 0.75, 0.99)
    }
    places["either side of 15 chunk ends"] = [
        end + i for end in range(chunk, length, chunk) for i in (-1, 0)
    ]
    identity = torch.eye(HEAD_DIM).repeat(heads, 1, 1)
    isotropic = Statistics(torch.zeros(heads, HEAD_DIM), identity, identity)
    for bits in 2, 3, 4:
        codec = fit_codec(isotropic, [Segment(HEAD_DIM, bits)])
        store = SequenceStore({0: LayerCodecs(codec, codec)}, Preset("needles", bits))
        for k, v in zip(keys.split(chunk), values.split(chunk), strict=True):
            store.begin([chunk])
            store.attend(0, k, k, v, scale=1)
            store.commit()
        for name, positions in places.items():
            asked = torch.tensor(positions).repeat(8)
            queries = _correlated(keys[asked].flatten(0, 1), 0.6, seed=9).view(
                len(asked), heads, -1
            )
            nothing = torch.zeros_like(queries)
            store.begin([len(asked)])
            output = store.attend(0, queries, nothing, nothing, scale=50)
            found = torch.einsum("qhd,thd->qht", output, values).argmax(-1) == asked[:, None]
            yield _between(
                f"needles found, {name}, {bits} bits", found.float().mean().item(), 0.95, 1
            )


def compression() -> Iterator[Check]:
    x = _unit_vectors(64, HEAD_DIM, seed=10).bfloat16()
    for quantizer, scales in (TurboQuantMSE, 1), (TurboQuantProd, 2):
        for bits in 2, 3, 4:
            measured = x.nbytes / quantizer(HEAD_DIM, bits).quantize(x).nbytes
            expected = 16 / (bits + 16 * scales / HEAD_DIM)
            yield _near(
                f"size against bf16, {quantizer.__name__}, {bits} bits", measured, expected, 0.001
            )


SUITES: list[Callable[[], Iterator[Check]]] = [distortion, bias, ranking, needles, compression]


def run_checks() -> list[Check]:
    """Runs every suite, prints a table for each, and returns all the checks."""
    tables, all_checks = [], []
    for suite in track(SUITES, "Validating"):
        checks = list(suite())
        rows = [
            [c.name, f"{c.measured:.4g}", c.expected, "ok" if c.passed else "FAILED"]
            for c in checks
        ]
        headings = ["check", "measured", "expected", "result"]
        tables.append(Table(suite.__name__.capitalize(), headings, rows))
        all_checks += checks
    print_tables(tables)
    return all_checks
