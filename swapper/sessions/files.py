"""Snapshots on disk. Everything here blocks, so it runs in worker threads.

A snapshot is `NAME.kv`, as llama-server wrote it, and `NAME.json`, which describes it. A name is
never used twice and the description is written last, so a `.kv` file without one is unfinished.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec

from swapper.backends.storage import checksum, stamps, write_atomically
from swapper.sessions.records import Record, Snapshot

VERSION = 1


class _Versioned(msgspec.Struct):
    version: int


class _Description(_Versioned):
    identity: str
    size: int
    checksum: str
    record: Record


def lock(folder: Path) -> int | None:
    """A descriptor that keeps other swappers out of the folder, or None if one is in it."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[bool]:
    descriptor = lock(folder)
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None:
            os.close(descriptor)


def scan(folder: Path) -> list[Snapshot]:
    """The snapshots in a locked folder. What is unfinished or unreadable is deleted."""
    snapshots = []
    for path in sorted({p.with_suffix(".kv") for p in folder.iterdir() if _is_ours(p)}):
        note = path.with_suffix(".json")
        try:
            data = note.read_bytes()
            if msgspec.json.decode(data, type=_Versioned).version > VERSION:
                continue  # a later release's: neither used nor harmed
            found = msgspec.json.decode(data, type=_Description)
            if path.stat().st_size == found.size:
                used_at = note.stat().st_mtime
                snapshots.append(
                    Snapshot(
                        found.record, found.identity, path, found.size, used_at, found.checksum
                    )
                )
                continue
        except (OSError, ValueError):
            pass
        delete(path)
    return snapshots


def _is_ours(path: Path) -> bool:
    return path.suffix in (".kv", ".json", ".part")


def accept(path: Path, size: int) -> bool:
    """Whether llama-server wrote all that it says it did. It also leaves files world-readable."""
    with contextlib.suppress(OSError):  # a container's files may not be ours to change
        path.chmod(0o600)
    try:
        return path.stat().st_size == size
    except OSError:
        return False


def commit(snapshot: Snapshot) -> None:
    assert snapshot.checksum
    with snapshot.path.open("rb") as file:
        os.fsync(file.fileno())
    description = _Description(
        VERSION, snapshot.identity, snapshot.size, snapshot.checksum, snapshot.record
    )
    write_atomically(snapshot.path.with_suffix(".json"), msgspec.json.encode(description))


def stamp_if_intact(snapshot: Snapshot) -> object | None:
    """The file's size and times, by which a later change would show."""
    stamp = stamps([snapshot.path])
    try:
        whole = snapshot.path.stat().st_size == snapshot.size
        return stamp if whole and checksum(snapshot.path) == snapshot.checksum else None
    except OSError:
        return None


def touch(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path.with_suffix(".json"))


def delete(path: Path) -> None:
    for suffix in (".json", ".part", ".kv"):
        with contextlib.suppress(OSError):
            path.with_suffix(suffix).unlink()


def delete_stray(path: Path) -> None:
    """Delete from a folder that no model of ours uses, unless another swapper has moved in."""
    with contextlib.suppress(OSError), locked(path.parent) as ours:
        if ours:
            delete(path)
            path.parent.rmdir()  # if that was the last


def spare_space(folder: Path) -> int:
    """Free bytes beyond the disk's last tenth; negative when already within it."""
    try:
        disk = shutil.disk_usage(folder)
    except OSError:
        return 0
    return disk.free - disk.total // 10
