"""Replaces a file's contents so that a failed write leaves the old contents intact."""

import os
import shutil
import stat
import tempfile
from pathlib import Path


def write_file(path: str | os.PathLike[str], contents: bytes) -> None:
    """Writes `contents` atomically, and keeps the file's permissions, owner and links.

    Readers see either the old file or the new one. Renaming cannot keep a hard link or another
    user's ownership, and needs a writable folder. In those cases the file is written in place, once
    there is known to be room for it.
    """
    if Path(path).exists() and not Path(path).is_file():
        Path(path).write_bytes(contents)  # A pipe or a device, such as /dev/stdout.
        return
    target = Path(os.path.realpath(path))
    old = target.stat() if target.exists() else None
    if old and not _can_rename_over(target, old):
        _write_in_place(target, contents)
        return
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, target.name)
        draft.touch()
        _write_in_place(draft, contents)
        if old:
            os.chown(draft, -1, old.st_gid)
            shutil.copystat(target, draft)
            draft.touch()
        draft.replace(target)


def _can_rename_over(target: Path, old: os.stat_result) -> bool:
    is_own = old.st_uid == os.geteuid() and old.st_gid in (os.getegid(), *os.getgroups())
    is_writable = bool(old.st_mode & stat.S_IWUSR) and os.access(target.parent, os.W_OK)
    return old.st_nlink == 1 and is_own and is_writable


def _write_in_place(path: Path, contents: bytes) -> None:
    size = path.stat().st_size
    # Append the part beyond the old end first, so that a full disk fails before any overwriting.
    try:
        with path.open("ab") as file:
            file.write(memoryview(contents)[size:])
    except OSError:
        if path.stat().st_size > size:
            os.truncate(path, size)
        raise
    with path.open("r+b") as file:
        file.write(memoryview(contents)[:size])
        file.truncate(len(contents))
        file.flush()
        os.fsync(file.fileno())
