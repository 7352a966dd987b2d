"""`tq calibrate --text`. tq-cache tests what the text does to the sample."""

from pathlib import Path

import pytest

from tq_cache import Profile
from tq_cache.capture.text import CalibrationText, own_text_digest

TEXT = "Příliš žluťoučký kůň úpěl ďábelské ódy.\n" * 15


def test_the_text_is_used_however_its_lines_end(tq, tiny):
    Path("own.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    result = tq("calibrate", tiny, "-o", "profile", "--engine=transformers", "--text=own.txt")
    assert result.exit_code == 0, (result.output, result.exception)
    assert own_text_digest(Profile.load("profile").identity) == CalibrationText.of(TEXT).own_digest


@pytest.mark.parametrize(
    ("contents", "cause"), [(b"Too little.", "too short"), (TEXT.encode("utf-16"), "not UTF-8")]
)
def test_a_bad_text_is_refused_before_the_model_loads(refusal, contents, cause):
    Path("own.txt").write_bytes(contents)
    assert cause in refusal("calibrate", "./no-model", "-o", "profile", "--text=own.txt")
