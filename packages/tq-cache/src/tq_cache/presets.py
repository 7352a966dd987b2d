"""Named cache formats."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Preset:
    """A query reads the first `sinks` tokens and its last `window` (itself included) exactly."""

    name: str
    key_bits: int
    value_bits: int
    window: int = 32
    sinks: int = 4

    def __post_init__(self) -> None:
        for name, least in ("window", 1), ("sinks", 0):
            value = getattr(self, name)
            if type(value) is not int or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


PRESETS = {preset.name: preset for preset in [Preset("tq4", 4, 4)]}

OPTIONS = ("window", "sinks")


def get_preset(name: str, **options: object) -> Preset:
    """The named preset, with any of `OPTIONS` replaced."""
    if name not in PRESETS:
        raise ValueError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    if unknown := sorted(options.keys() - OPTIONS):
        raise ValueError(f"unknown option {unknown[0]!r}; a preset's are {', '.join(OPTIONS)}")
    return replace(PRESETS[name], **options)  # type: ignore[arg-type]
