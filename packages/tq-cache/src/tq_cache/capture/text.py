"""The text that a model is calibrated on: the bundled files, and the user's own beside them."""

import hashlib
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

from tq_cache.capture.identity import Identity
from tq_cache.errors import UsageError

_BUNDLED_FILES = (
    ("calibration.txt", 2048),
    ("calibration_data.txt", 1024),
    ("calibration_prose.txt", 1024),
)
"""Each file, with the tokens that it fills in a sample.

Loading a saved cache may calibrate on its text again, so add a file rather than edit one.
"""

_MIN_CHARACTERS = 500
_MAX_CHARACTERS = 1 << 16
"""This is several times what a sample can hold, and little enough to tokenize at each start."""

_EXCERPTS = 8

_BUNDLED_SETTING, _OWN_SETTING = "bundled_texts", "own_text"
"""The settings under which a profile records its text."""


@dataclass(frozen=True)
class CalibrationText:
    """`own` is the user's text, if any, and `bundled_count` is how many bundled files are used."""

    own: str | None = None
    bundled_count: int = len(_BUNDLED_FILES)

    @classmethod
    def of(cls, own: str | None) -> "CalibrationText":
        """Checks the user's text, and keeps only excerpts of a long one. Raises `UsageError`."""
        if own is None:
            return cls()
        if not isinstance(own, str):
            raise UsageError(
                f"the calibration text must be a string, not {type(own).__name__}. For a file, "
                'pass Path(name).read_text(encoding="utf-8").'
            )
        own = own.strip()
        if len(own) < _MIN_CHARACTERS:
            raise UsageError(
                f"the calibration text is too short: {own[:40]!r} has {len(own)} characters in "
                f"all, and at least {_MIN_CHARACTERS} are needed. About 12,000 are best."
            )
        return cls("".join(excerpts(own, _MAX_CHARACTERS)))

    def bundled(self) -> list[tuple[str, int]]:
        """Returns each bundled file's contents, with the tokens that it fills in a sample."""
        return [
            (files("tq_cache.capture").joinpath(name).read_text(encoding="utf-8"), tokens)
            for name, tokens in _BUNDLED_FILES[: self.bundled_count]
        ]

    @property
    def own_digest(self) -> str | None:
        return self.own and hashlib.sha256(self.own.encode()).hexdigest()

    def recorded_in(self, model: Identity) -> Identity:
        """Returns the identity of the model's profile on this text."""
        settings: dict[str, Any] = {}
        if self.bundled_count > 1:
            settings[_BUNDLED_SETTING] = self.bundled_count
        if self.own:
            settings[_OWN_SETTING] = self.own_digest
        return replace(model, config=model.config | settings)

    def with_bundled_files_of(self, profile: Identity) -> "CalibrationText":
        """Uses the files that `profile` did: only the first, if it records no count."""
        return replace(self, bundled_count=profile.config.get(_BUNDLED_SETTING, 1))


def own_text_digest(profile: Identity) -> str | None:
    """Identifies the user's text that a profile was calibrated on; None if there was none."""
    return profile.config.get(_OWN_SETTING)


def excerpts[T: (str, list[int])](sequence: T, limit: int) -> list[T]:
    """Returns evenly spaced slices, from the start to the end, of at most `limit` items in all."""
    if len(sequence) <= limit:
        return [sequence]
    length = limit // _EXCERPTS
    starts = (i * (len(sequence) - length) // (_EXCERPTS - 1) for i in range(_EXCERPTS))
    return [sequence[start : start + length] for start in starts]
