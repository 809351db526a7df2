"""A note of the keys that a config had, by which a restart tells if it has lost any. It blocks."""

from pathlib import Path

import msgspec

from swapper.config.key_changes import KnownKeys
from swapper.system.hashing import digest
from swapper.system.storage import state_home, write_atomically

VERSION = 1


class _Note(msgspec.Struct):
    version: int
    known: KnownKeys


def path_for(file: Path | None, config_dir: Path | None) -> Path:
    names = [str(place.absolute()) if place else "" for place in (file, config_dir)]
    return state_home() / "known-keys" / f"{digest(repr(names))}.json"


def read(path: Path) -> KnownKeys:
    try:
        note = msgspec.json.decode(path.read_bytes(), type=_Note)
    except (OSError, ValueError):
        return KnownKeys()
    return note.known if note.version == VERSION else KnownKeys()


def write(path: Path, known: KnownKeys) -> None:
    """A config without keys needs no note. Raises OSError."""
    if known.has_keys:
        if read(path) != known:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(path, msgspec.json.encode(_Note(VERSION, known)))
    elif read(path).has_keys:
        path.unlink()
