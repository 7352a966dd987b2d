"""Keeps fitted codecs on disk, so that a later start reads them instead of fitting them again.

A file holds exactly the tensors that fitting gave, so pages mean the same with it and without it.
"""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch

from tq_cache.capture.calibration import profile_directory
from tq_cache.capture.profile import Profile
from tq_core import Segment, ShapedCodec
from tq_core.storage import FileFormat

LayerSide = tuple[int, int]
"""Holds a layer's number, and 0 for its keys or 1 for its values."""

_METHOD = 1
"""Part of each file's name. Raise it when the same profile and settings would give other codecs."""

_MIN_PROFILE_BYTES = 4 << 20
"""Fitting a smaller profile takes a few tenths of a second at most, which is not worth a file."""

_MAX_FOLDER_BYTES = 2 << 30
_TENSORS = "mean", "synthesis", "analysis", "feedback", "probe"
_FORMAT = FileFormat("codecs", version=1)
_SUFFIX = ".codecs"

logger = logging.getLogger(__name__)


def cached_codecs(
    profile: Profile, settings: Any, fit: Callable[[], dict[LayerSide, ShapedCodec]]
) -> dict[LayerSide, ShapedCodec]:
    """Returns the result of `fit`, from disk if an earlier call left it there.

    `settings` must suit JSON, and hold everything but the profile on which that result depends.
    """
    if profile.nbytes < _MIN_PROFILE_BYTES:
        return fit()
    key = hashlib.sha256(json.dumps([_METHOD, profile.digest(), settings]).encode()).hexdigest()
    path = profile_directory() / "codecs" / f"{key[:32]}{_SUFFIX}"
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises if the directory is unreadable)
        try:
            return _read(path, key)
        except (ValueError, KeyError, TypeError) as error:
            logger.warning("Fitting the codecs again, because the kept ones are invalid: %s", error)
    codecs = fit()
    try:
        _write(path, key, codecs)
    except OSError as error:
        logger.info("Cannot keep the codecs (%s), so each start will fit them.", error)
    return codecs


def _read(path: Path, key: str) -> dict[LayerSide, ShapedCodec]:
    header, tensors = _FORMAT.read(path)
    if header["key"] != key:
        raise ValueError(f"{path} was made for another profile or other settings")
    # The modification time records the last use, by which files are evicted.
    with contextlib.suppress(OSError):
        os.utime(path)
    return {
        (number, side): ShapedCodec(
            tuple(Segment(*segment) for segment in segments),
            **{name: tensors[f"{number}.{side}.{name}"] for name in _TENSORS},
        )
        for number, side, segments in header["codecs"]
    }


def _write(path: Path, key: str, codecs: dict[LayerSide, ShapedCodec]) -> None:
    size = sum(codec.nbytes for codec in codecs.values())
    if size > _MAX_FOLDER_BYTES:
        return
    listing = []
    tensors: dict[str, torch.Tensor] = {}
    for (number, side), codec in codecs.items():
        listing.append([number, side, [astuple(segment) for segment in codec.segments]])
        tensors |= {f"{number}.{side}.{name}": getattr(codec, name) for name in _TENSORS}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    _FORMAT.write(path, {"key": key, "codecs": listing}, tensors)
    _evict(path.parent)


def _evict(folder: Path) -> None:
    """Deletes the least recently used files until the rest fit the limit.

    Subfolders are searched too, because a process that was killed leaves its draft in one.
    """
    files = []
    for path in folder.rglob(f"*{_SUFFIX}"):
        # Another process may be renaming or evicting the same file.
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > _MAX_FOLDER_BYTES:
            path.unlink(missing_ok=True)
