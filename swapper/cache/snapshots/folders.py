"""The folders of snapshots: which are swapper's, who may use each, and what is wrong with one.

Each model command has a folder of its own, where its server saves slots. A running swapper
holds a lock on the folders of its models, so two swappers never touch each other's files.
Everything here blocks.
"""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec

from swapper.system.hashing import digest
from swapper.system.storage import state_home, write_atomically

_NAME = re.compile(r"[0-9a-f]{16}(\.\d+)?")


def under(root: Path) -> list[Path]:
    """Those that swapper may have made. Raises OSError if that can't be told."""
    try:
        named = [path for path in root.iterdir() if _NAME.fullmatch(path.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [path for path in named if path.is_dir() and not path.is_symlink()]


def key_of(folder: Path) -> str:
    """Of its command. A second swapper with that command has KEY.1, and so on."""
    return folder.name.partition(".")[0]


def make(folder: Path) -> None:
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)


def let_others_write(folder: Path) -> bool:
    """For a container's user, who comes in by a mount. The folder above keeps the rest out."""
    try:
        folder.parent.chmod(0o700)
        folder.chmod(0o777)
    except OSError:
        return False
    return True


def lock(folder: Path) -> int | None:
    """A descriptor that keeps other swappers out of the folder, or None if one is in it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return descriptor


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[bool]:
    descriptor = lock(folder)
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None:
            os.close(descriptor)


def is_gone(folder: Path, descriptor: int) -> bool:
    """Whether the locked folder has been deleted, moved or replaced."""
    try:
        return not os.path.samestat(folder.stat(), os.fstat(descriptor))
    except OSError:
        return True


def spare_space(folder: Path) -> int:
    """Free bytes beyond the disk's last tenth; negative when already within it."""
    try:
        disk = shutil.disk_usage(_nearest_existing(folder))
    except OSError:
        return 0
    return disk.free - disk.total // 10


def problem(folder: Path, own_bytes: int) -> str:
    """Why nothing can be saved there now, if so. Snapshots of `own_bytes` could make way."""
    existing = _nearest_existing(folder)
    try:
        if not existing.is_dir():
            return f"{folder} can't be written, as {existing} is not a folder"
        if os.statvfs(existing).f_flag & os.ST_RDONLY:
            return f"{folder} can't be written, as its disk is read-only"
    except OSError as error:
        return f"{folder} can't be written ({error.strerror})"
    if not os.access(existing, os.W_OK | os.X_OK):
        subject = "it" if existing == folder else existing
        return f"{folder} can't be written, as {subject} is read-only (permission denied)"
    if spare_space(existing) + own_bytes <= 0:
        return f"the disk of {folder} is full: snapshots keep off its last tenth"
    return ""


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))


class _Roots(msgspec.Struct):
    version: int
    roots: list[str]


def roots_used_by(config_name: str, now_in_use: Path | None) -> list[Path]:
    """Every root that this config has had, as it may no longer name one that holds prompts."""
    note, known = state_home() / "snapshot-dirs" / digest(config_name), []
    with contextlib.suppress(OSError, ValueError):
        known = msgspec.json.decode(note.read_bytes(), type=_Roots).roots
    if now_in_use and str(now_in_use) not in known:
        known.append(str(now_in_use))
        with contextlib.suppress(OSError):  # the learned figures will warn of that folder
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(note, msgspec.json.encode(_Roots(1, known)))
    return list(map(Path, known))
