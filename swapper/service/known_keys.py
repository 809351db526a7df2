"""A note of the keys that a config had, by which a restart tells if it has lost any. It blocks."""

from pathlib import Path

import msgspec

from swapper.config.key_changes import KnownKeys
from swapper.models import walking
from swapper.system.file_system import make_private_folder
from swapper.system.hashing import digest
from swapper.system.storage import state_home, write_atomically

VERSION = 1


class _Note(msgspec.Struct):
    version: int
    known: KnownKeys


class _Port(msgspec.Struct):
    version: int
    note: str  # the file name of the note of the config that was last served on it


def _folder() -> Path:
    return state_home() / "known-keys"


def _path_of_port(port: int) -> Path:
    return _folder() / f"port-{port}.json"


def path_for(file: Path | None, config_dir: Path | None) -> Path:
    names = [str(place.absolute()) if place else "" for place in (file, config_dir)]
    return _folder() / f"{digest(repr(names))}.json"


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
            make_private_folder(path.parent)
            write_atomically(path, msgspec.json.encode(_Note(VERSION, known)))
    elif read(path).has_keys:
        path.unlink()


def give_port(port: int, note: Path | None) -> None:
    """Note which config is served on a port. None stands for one without keys. Raises OSError."""
    if not port or _note_on_port(port) == note:
        return
    if note:
        write_atomically(_path_of_port(port), msgspec.json.encode(_Port(VERSION, note.name)))
    else:
        _path_of_port(port).unlink(missing_ok=True)


def left_on_port(port: int) -> KnownKeys:
    """The keys of the config that was last served on a port, if a file that held some is gone."""
    note = _note_on_port(port)
    known = read(note) if note else KnownKeys()
    with_keys = (Path(name) for name, file in known.files.items() if file.key_count)
    return known if any(map(walking.is_gone, with_keys)) else KnownKeys()


def _note_on_port(port: int) -> Path | None:
    try:
        found = msgspec.json.decode(_path_of_port(port).read_bytes(), type=_Port)
    except (OSError, ValueError):
        return None
    return _folder() / found.note if found.version == VERSION else None
