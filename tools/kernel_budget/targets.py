"""Checks a whole step's estimated time on an H100 against its targets."""

from collections.abc import Iterator

from kernel_budget.limits import Verdict, grouped, latent
from kernel_budget.step import TimedLaunch, flash_attention_microseconds, time_layer
from kernel_budget.workloads import StepSpec
from tq_cache.layer import LayerShape
from tq_cache.score import prefill_cost

_K = 1024

SPEED_UPS = [
    (4, 1, 8 * _K, 0.9),
    (4, 1, 32 * _K, 1.8),
    (4, 8, 8 * _K, 2.3),
    (4, 64, 2 * _K, 2.9),
    (4, 64, 32 * _K, 3.7),
    (3, 64, 32 * _K, 4.4),
]
"""Each entry holds bits, batch size, context, and the least speed-up over bf16 FlashAttention."""

FIXED_MICROSECONDS = {
    "one token": (StepSpec(grouped(), (8 * _K,)), 12),
    "4 speculative tokens": (StepSpec(grouped(), (8 * _K,), new=4), 12),
    "MLA": (StepSpec(latent(), (8 * _K,)), 25),
}
"""A layer may spend at most this long outside `attend_pages`, launch gaps included."""

SKEW = 1.2
STORE_MICROSECONDS = 360
"""Storing a chunk of 8,192 tokens may take at most this long."""
RATE_TOLERANCE = 0.3


def _total(timed: list[TimedLaunch]) -> float:
    return sum(each.microseconds for each in timed)


def _details(timed: list[TimedLaunch]) -> str:
    return "".join(
        f"\n    {each.name:17}{each.microseconds:7.2f} us a layer{each.estimate.blocks:6} blocks"
        f"{each.estimate.serial_cycles:9,.0f} serial cycles{each.estimate.dram_bytes / 1e6:8.1f} "
        f"MB of DRAM{each.estimate.l2_bytes / 1e6:8.1f} MB of L2, bound by {each.estimate.limit}"
        for each in timed
    )


def _speed_ups() -> Iterator[Verdict]:
    for bits, batch, context, target in SPEED_UPS:
        spec = StepSpec(grouped(128, bits), (context,) * batch)
        timed, baseline = time_layer("step", spec), flash_attention_microseconds(spec)
        ratio = baseline / _total(timed)
        line = f"tq{bits}, {batch} x {context // _K}k: {_total(timed):.1f} us, "
        line += f"{ratio:.2f}x bf16 FlashAttention's speed (at least {target}x), "
        line += f"{flash_attention_microseconds(spec, fp8=True) / _total(timed):.2f}x FP8's"
        yield line + _details(timed), ratio >= target


def _fixed_costs() -> Iterator[Verdict]:
    for name, (spec, limit) in FIXED_MICROSECONDS.items():
        timed = time_layer("step", spec)
        fixed = _total([each for each in timed if each.name != "attend_pages"])
        line = f"fixed cost, {name}: {fixed:.1f} us a layer (at most {limit})"
        yield line + _details(timed), fixed <= limit


def _skew() -> Verdict:
    lengths = (128 * _K, *[_K] * 255)
    skewed = time_layer("step", StepSpec(grouped(), lengths))
    even = time_layer("step", StepSpec(grouped(), (sum(lengths) // len(lengths),) * len(lengths)))
    ratio = _total(skewed) / _total(even)
    line = f"one 128k request among 255 of 1k: {ratio:.2f}x an even batch's time (at most {SKEW}x)"
    return line + _details(skewed), ratio <= SKEW


def _store() -> Verdict:
    timed = time_layer("store", StepSpec(grouped(), (8 * _K,), new=8 * _K, layers=1))
    line = f"storing 8,192 tokens: {_total(timed):.0f} us (at most {STORE_MICROSECONDS})"
    return line + _details(timed), _total(timed) <= STORE_MICROSECONDS


def _prefill_rates() -> Iterator[Verdict]:
    """Checks that the rates that choose between codes and `read` still match the kernels."""
    llama = LayerShape(32, 8, 128, 128)
    deepseek = LayerShape(16, 1, 576, 512, expanded_dims=(192, 128))
    for name, shape, assumed, operation, old, new in (
        ("codes", grouped(), llama, "attend", 32 * _K, 512),
        ("a chunk", grouped(), llama, "attend", 0, 4 * _K),
        ("read", grouped(), llama, "read", 8 * _K, 1),
        ("MLA's codes", latent(), deepseek, "attend", 32 * _K, 128),
    ):
        found = _total(time_layer(operation, StepSpec(shape, (old + new,), new, layers=1)))
        expected = prefill_cost.codes_microseconds(assumed, old, new)
        if operation == "read":
            expected = prefill_cost.read_microseconds(assumed, old)
        line = f"prefill, {name}: {found:.0f} us, where the choice of engine assumes {expected:.0f}"
        yield line, abs(expected / found - 1) <= RATE_TOLERANCE


def check() -> list[Verdict]:
    return [*_speed_ups(), *_fixed_costs(), _skew(), _store(), *_prefill_rates()]
