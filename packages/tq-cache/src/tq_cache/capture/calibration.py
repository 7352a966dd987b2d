"""Calibrates once per model, and keeps the profile on disk."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock, FileLock, Timeout
from tqdm import tqdm  # type: ignore[import-untyped]

from tq_cache.capture.identity import Identity
from tq_cache.capture.profile import Profile, ProfileError
from tq_cache.capture.recorder import Measurement, Recorder, weigh
from tq_cache.capture.sample import CalibrationSample
from tq_core.precision import without_autocast

Forward = Callable[[torch.Tensor, torch.Tensor, Recorder], None]
"""Runs the model on `[2, tokens]` ids and positions, with the recorder as its attention."""

_METHOD = 2
"""This is part of each cached file's name.

Raise it when the same sample would give other statistics.
"""

_SILENT_WAIT_SECONDS = 2
_MAX_WAIT_SECONDS = 300

logger = logging.getLogger(__name__)


class _WideLinear(torch.overrides.TorchFunctionMode):
    """Multiplies 16-bit layers in float32, which most CPUs do several times faster."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.linear or kwargs or args[0].itemsize != 2:
            return func(*args, **(kwargs or {}))
        widened: list[Any] = [x if x is None else x.float() for x in args]
        return func(*widened).to(args[0].dtype)


def profile_directory() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("TQ_CACHE_DIR") or caches / "turboquant").expanduser()


class RankGroup:
    """The processes that hold one model between them. This base class stands for a single one."""

    is_leader = True

    def broadcast(self, value: Any) -> Any:
        """Returns the leader's `value`."""
        return value

    def merge(self, own: dict[int, Measurement]) -> dict[int, Measurement]:
        """Returns the whole model's measurements, from each rank's."""
        return own


@without_autocast()
def cached_profile(
    identity: Identity,
    sample: CalibrationSample,
    run: Forward,
    device: torch.device,
    ranks: RankGroup | None = None,
) -> tuple[Profile, str]:
    """Returns the model's profile and where it came from. `run` is called only if none is cached.

    Only the leading rank touches the disk. Other engines wait for its profile, for a while.
    """
    ranks = ranks or RankGroup()
    key = json.dumps(
        [_METHOD, asdict(identity), *(tensor.tolist() for tensor in sample)], sort_keys=True
    )
    path = profile_directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.safetensors"
    with contextlib.ExitStack() as stack:
        if ranks.is_leader:
            stack.enter_context(_locked(path))
        if profile := ranks.broadcast(_load(path, identity) if ranks.is_leader else None):
            return profile, f"read from {path}"
        recorder, passages = Recorder(), list(zip(*sample, strict=True))
        if ranks.is_leader:
            passages = tqdm(passages, "Calibrating TurboQuant", unit="passage")
        with torch.no_grad(), _WideLinear() if device.type == "cpu" else contextlib.nullcontext():
            for ids, positions in passages:
                run(ids, positions, recorder)
        profile = Profile(identity, weigh(ranks.merge(recorder.measurements(len(sample.ids)))))
        return profile, ranks.broadcast(_save(path, profile) if ranks.is_leader else None)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock only saves repeated work, so calibration goes ahead if it cannot be had."""
    lock = FileLock(path.with_name(f".{path.stem}.lock"))
    with contextlib.suppress(OSError):
        if not _acquire(lock, _SILENT_WAIT_SECONDS):
            logger.warning(
                "Waiting up to %d s for another process, which holds %s while it calibrates this "
                "model.",
                _MAX_WAIT_SECONDS,
                lock.lock_file,
            )
            if not _acquire(lock, _MAX_WAIT_SECONDS):
                logger.warning("The other process has not finished. Going on without it.")
    try:
        yield
    finally:
        lock.release()


def _acquire(lock: BaseFileLock, seconds: float) -> bool:
    try:
        lock.acquire(timeout=seconds)
    except Timeout:
        return False
    return True


def _load(path: Path, identity: Identity) -> Profile | None:
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises if the directory is unreadable)
        try:
            return Profile.load(path, identity)
        except ProfileError as error:
            logger.warning("Calibrating again, because %s", error)
    return None


def _save(path: Path, profile: Profile) -> str:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not Profile.is_file(path):
            path.unlink(missing_ok=True)
        profile.save(path)
    except OSError as error:
        logger.warning(
            "Cannot keep the profile (%s). Set TQ_CACHE_DIR to a writable folder.", error
        )
        return "calibrated, and not saved"
    return f"calibrated, and saved to {path}"
