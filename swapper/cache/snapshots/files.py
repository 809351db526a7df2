"""Snapshots on disk. Everything here blocks, so it runs in worker threads.

A snapshot is `NAME.kv`, as llama-server wrote it, and `NAME.json`, which describes it. A name is
never used twice and the description is written last, so a `.kv` file without one is unfinished.
A file is deleted only if both its name and its first bytes show that it is one of these.

The description holds the conversation's text in Base64. Its `origin` has a hash of each flag,
variable and file that shaped the cache, by which the snapshot follows its model through a harmless
edit. Earlier releases wrote no `origin`, and no `begun_at`, `checkpoints` or `last_turn` in the
record, so a field that is added must be optional.
"""

import contextlib
import os
import re
from collections.abc import Collection, Container
from pathlib import Path

import msgspec
import xxhash

from swapper.cache.records import Record, Snapshot
from swapper.config.units import MIB
from swapper.engines import SLOT_FILE_STARTS
from swapper.engines.origin import Origin
from swapper.system import descriptors, presence
from swapper.system.file_system import create_private, is_in_use, patiently, sync
from swapper.system.hashing import checksum
from swapper.system.ram_disk import FOLDER_PREFIX
from swapper.system.storage import stamps, write_atomically

VERSION = 1
_NAME = re.compile(r"[0-9a-f]{16}\.(kv|json|part)")
LINK_SUFFIX = ".ram"  # of a link to a file in RAM, which lasts for one save or restore
_LINK = re.compile(r"[0-9a-f]{16}\.ram")
_DESCRIPTION_START = b'{"version":%d,"identity":"' % VERSION


class _Versioned(msgspec.Struct):
    version: int


class _Description(_Versioned):
    identity: str
    size: int
    checksum: str
    record: Record
    origin: Origin | None = None
    maker: str | None = None


def scan(folder: Path) -> list[Snapshot]:
    """The whole snapshots in a locked folder. Raises OSError."""
    snapshots = []
    for path in _named_like_ours(folder):
        note = path.with_suffix(".json")
        with contextlib.suppress(FileNotFoundError, IsADirectoryError, PermissionError, ValueError):
            found = msgspec.json.decode(note.read_bytes(), type=_Description)
            if found.version == VERSION and path.stat().st_size == found.size:
                snapshots.append(_snapshot_of(found, path, note.stat().st_mtime))
    return snapshots


def _snapshot_of(found: _Description, path: Path, used_at: float) -> Snapshot:
    return Snapshot(
        record=found.record.begun_by(used_at),
        identity=found.identity,
        path=path,
        size=found.size,
        used_at=used_at,
        checksum=found.checksum,
        origin=found.origin,
        maker=found.maker,
    )


def unfinished(folder: Path, whole: Collection[Snapshot]) -> list[Path]:
    """The files that swapper began there, and that belong to no whole snapshot."""
    found = [p for p in folder.iterdir() if _LINK.fullmatch(p.name) and _leads_to_ram(p)]
    for path in set(_named_like_ours(folder)) - {snapshot.path for snapshot in whole}:
        with contextlib.suppress(PermissionError):
            notes = [path.with_suffix(".json"), path.with_suffix(".part")]
            notes = [note for note in notes if _starts_with(note, _DESCRIPTION_START)]
            if notes:
                found += [path, *notes]
            elif _starts_with(path, SLOT_FILE_STARTS) and not _is_from_a_later_release(path):
                found.append(path)
    return found


def _leads_to_ram(path: Path) -> bool:
    return path.is_symlink() and f"/{FOLDER_PREFIX}" in str(path.readlink())


def _named_like_ours(folder: Path) -> list[Path]:
    return sorted({p.with_suffix(".kv") for p in folder.iterdir() if _NAME.fullmatch(p.name)})


def _starts_with(path: Path, start: bytes | tuple[bytes, ...]) -> bool:
    if path.is_symlink() or not presence.is_file(path):
        return False
    with path.open("rb") as file:
        return file.read(64).startswith(start)


def _is_from_a_later_release(path: Path) -> bool:
    try:
        data = path.with_suffix(".json").read_bytes()
        return msgspec.json.decode(data, type=_Versioned).version > VERSION
    except (FileNotFoundError, IsADirectoryError, ValueError):
        return False


def accept(path: Path, size: int) -> bool:
    """Whether llama-server wrote all that it says it did. It also leaves files world-readable."""
    with contextlib.suppress(OSError):  # a container's files may not be ours to change
        path.chmod(0o600)
    with contextlib.suppress(OSError):
        return path.stat().st_size == size
    return False


def copy(source: Path, snapshot: Snapshot, wanted: Container[Snapshot]) -> str:
    """Copy a snapshot's file to its path, and return the checksum. Raises OSError.

    It stops short once the snapshot is no longer among those that are wanted.
    """
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(MIB))
    with source.open("rb", buffering=0) as original, create_private(snapshot.path) as file:
        while snapshot in wanted and (count := original.readinto(buffer)):
            digest.update(buffer[:count])
            file.write(buffer[:count])
    return digest.hexdigest()


def commit(snapshot: Snapshot) -> None:
    sync(snapshot.path)
    describe(snapshot)


def describe(snapshot: Snapshot) -> None:
    assert snapshot.checksum
    description = _Description(
        version=VERSION,
        identity=snapshot.identity,
        size=snapshot.size,
        checksum=snapshot.checksum,
        record=snapshot.record,
        origin=snapshot.origin,
        maker=snapshot.maker,
    )
    write_atomically(snapshot.path.with_suffix(".json"), msgspec.json.encode(description))
    date(snapshot)


def move(old: Path, snapshot: Snapshot) -> None:
    """Move a snapshot's files. At each step, one description has its file. Raises OSError."""
    describe(snapshot)
    if old != snapshot.path:
        patiently(lambda: old.rename(snapshot.path))
        with contextlib.suppress(OSError):
            delete(parts_of(old))


def let_others_read(path: Path) -> None:
    with contextlib.suppress(OSError):  # then it is the other user's own
        path.chmod(0o644)


def checksum_of(snapshot: Snapshot) -> str:
    return patiently(lambda: checksum(snapshot.path))


def stamp_if_intact(snapshot: Snapshot) -> object | None:
    """The file's size and times, by which a later change would show. Raises OSError."""
    stamp = stamps([snapshot.path])
    try:
        whole = snapshot.path.stat().st_size == snapshot.size
        return stamp if whole and checksum_of(snapshot) == snapshot.checksum else None
    except OSError as error:
        if descriptors.ran_out(error) or is_in_use(error):  # which says nothing of the file
            raise
        return None


def date(snapshot: Snapshot) -> None:
    """Store the time of a snapshot's last use, as its description's modification time."""
    with contextlib.suppress(OSError):
        os.utime(snapshot.path.with_suffix(".json"), (snapshot.used_at, snapshot.used_at))


def parts_of(path: Path) -> tuple[Path, ...]:
    """A snapshot's files. The description comes last, as it proves the rest to be swapper's."""
    return tuple(map(path.with_suffix, (".kv", ".part", ".json")))


def delete(paths: Collection[Path]) -> None:
    """Delete the files that exist, as a read-only disk refuses even others. Raises OSError."""
    for path in paths:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.lstat()
            path.unlink()
