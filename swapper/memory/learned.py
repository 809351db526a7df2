"""Figures that outlive swapper: a small file for each command and set of files. It blocks."""

import contextlib
import time
from pathlib import Path

import msgspec

from swapper.system import presence
from swapper.system.file_system import make_private_folder
from swapper.system.storage import state_home, write_atomically

VERSION = 1
KEPT_FOR = 365 * 86400
_NAMES = "[0-9a-f]" * 32 + ".json"


class Learned(msgspec.Struct, frozen=True, omit_defaults=True):
    version: int
    loaded: dict[str, int]  # bytes by device, just after the load
    peak: dict[str, int]
    load_seconds: float
    at_least: dict[str, int] | None = None  # shown by running out of memory


def _path(key: str) -> Path:
    return state_home() / "learned" / f"{key}.json"


def read(key: str) -> Learned | None:
    """Raises ValueError, with the file's name, if it is damaged."""
    try:
        data = _path(key).read_bytes()
    except OSError:
        return None
    try:
        if msgspec.json.decode(data, type=dict).get("version") != VERSION:
            return None
        return msgspec.json.decode(data, type=Learned)
    except ValueError:
        raise ValueError(f"{_path(key)} is damaged") from None


def rename(old: str, new: str) -> None:
    """Unless there is a figure under the new key already."""
    with contextlib.suppress(OSError):
        if old != new and not presence.exists(_path(new)):
            _path(old).rename(_path(new))


def write(key: str, learned: Learned) -> None:
    """Raises OSError."""
    path = _path(key)
    make_private_folder(path.parent)
    is_new = not presence.exists(path)
    write_atomically(path, msgspec.json.encode(learned))
    for other in path.parent.glob(_NAMES) if is_new else ():  # each engine upgrade leaves some
        with contextlib.suppress(OSError, ValueError):
            if time.time() - other.stat().st_mtime > KEPT_FOR and read(other.stem):
                other.unlink()
