"""Named cache formats."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from tq_cache.errors import UsageError


@dataclass(frozen=True)
class Preset:
    """`bits` is the mean code bits over keys, values and layers.

    A query reads the first `sinks` tokens and its last `window` (itself included) exactly.
    `key_bits` and `value_bits` fix that side's width in every layer. `skip_layers` stay exact.
    """

    name: str
    bits: float
    method: Literal["shaped", "paper", "prod-groups"] = "shaped"
    window: int = 32
    sinks: int = 4
    key_bits: int | None = None
    value_bits: int | None = None
    skip_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        _check("window", self.window, 1)
        _check("sinks", self.sinks, 0)
        for name in "key_bits", "value_bits":
            if (bits := getattr(self, name)) is None:
                continue
            if self.method != "shaped":
                raise UsageError(f"{self.name} has fixed widths; set {name} on a tq preset")
            if type(bits) is not int or not 1 <= bits <= 4:
                raise UsageError(f"{name} must be 1, 2, 3 or 4, not {bits!r}")
        if not isinstance(self.skip_layers, list | tuple | set | range):
            raise UsageError(f"skip_layers must be a list of numbers, not {self.skip_layers!r}")
        for layer in self.skip_layers:
            _check("a skipped layer", layer, 0)
        object.__setattr__(self, "skip_layers", tuple(sorted(set(self.skip_layers))))


def _check(name: str, value: object, least: int) -> None:
    if type(value) is not int or value < least:
        raise UsageError(f"{name} must be an integer of at least {least}, not {value!r}")


PRESETS = {
    preset.name: preset
    for preset in [
        *(Preset(f"tq{bits}", bits) for bits in (4, 3.5, 3, 2.5, 2)),
        *(Preset(f"paper-{bits}", bits, "paper") for bits in (3.5, 2.5)),
        Preset("prod-k3v2", 2.5, "prod-groups", window=128, sinks=0),
    ]
}

OPTIONS = ("key_bits", "value_bits", "window", "sinks", "skip_layers")


def get_preset(name: str, /, **options: Any) -> Preset:
    """Returns the named preset, with any of `OPTIONS` replaced."""
    if name not in PRESETS:
        raise UsageError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    if unknown := sorted(options.keys() - OPTIONS):
        raise UsageError(f"unknown option {unknown[0]!r}; a preset's are {', '.join(OPTIONS)}")
    return replace(PRESETS[name], **options)
