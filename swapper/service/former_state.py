"""Joining a service's state with its user's, so that each sees the other's pulls and sizes.

The units of releases 8042a25 and 5dd5b13 had a state folder of their own, and keep it for as long
as they are in use. A later unit names that folder in FORMER_STATE. Everything here blocks.
"""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from swapper.system import presence
from swapper.system.storage import state_home, write_atomically

FORMER_STATE = "SWAPPER_FORMER_STATE"
# What a service keeps, each with the fields that are joined if both folders have the same file.
# Nothing else may move, as up to systemd 253 a user's unit had ~/.config/swapper for it.
STORED = {
    "forgotten": (),
    "known-keys": (),
    "learned": (),
    "model-names.json": ("claims",),
    "named-files": (),
    "pauses": (),
    "peers": (),
    "pulled": ("blobs", "made"),
    "snapshot-dirs": ("roots",),
    "usage": (),
    "wrapped-servers": (),
}


def take_over() -> list[str]:
    """Move the former state to the user's folder, or else go on using it. Returns any warning."""
    former = os.environ.pop(FORMER_STATE, "")
    if not former:
        return []
    os.environ.pop("STATE_DIRECTORY", None)
    shared = state_home()
    try:
        _move(Path(former), shared)
    except OSError as error:
        os.environ["STATE_DIRECTORY"] = former
        cause = f"The state in {former} can't be moved to {shared} ({error.strerror})"
        loss = "the service and its user's commands don't share pulled models and measured sizes"
        return [f"{cause}, so {loss}. Correct that, and restart the service."]
    return []


def _move(former: Path, shared: Path) -> None:
    """Nothing is deleted until everything has been copied. Raises OSError."""
    shared.mkdir(mode=0o700, parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=shared).close()  # whether it can be written at all
    if former.resolve() == shared.resolve():  # later versions of systemd link the two
        return
    files = {file: fields for name, fields in STORED.items() for file in _files(former / name)}
    for history in _files(former / "usage"):
        if presence.exists(shared / "usage" / history.name):  # two can't be joined, so both stay
            del files[history]
    for file, fields in files.items():
        _copy(file, shared / file.relative_to(former), fields)
    for file in files:
        file.unlink()
    (former / "model-names.lock").unlink(missing_ok=True)
    for name in STORED:
        with contextlib.suppress(OSError):
            (former / name).rmdir()


def _files(path: Path) -> list[Path]:
    paths = sorted(path.iterdir()) if presence.is_folder(path) else [path]
    return [found for found in paths if presence.is_file(found)]


def _copy(file: Path, target: Path, fields: tuple[str, ...]) -> None:
    data = file.read_bytes()
    if presence.exists(target):
        is_newer = file.stat().st_mtime > target.stat().st_mtime
        data = joined(data, target.read_bytes(), fields, is_services_newer=is_newer)
    target.parent.mkdir(mode=0o700, exist_ok=True)
    write_atomically(target, data)


def joined(
    services: bytes, users: bytes, fields: tuple[str, ...], *, is_services_newer: bool
) -> bytes:
    """The newer record, with both records' entries in these fields.

    The service's entries come first, so that its clients' names for models keep their meaning.
    """
    first = _record(services)
    second = _record(users)
    if not first or not second:
        return services if first else users
    if first.get("version") != second.get("version"):
        return users
    record = first if is_services_newer else second
    for field in fields:
        match first.get(field, []), second.get(field, []):
            case list(ours), list(theirs):
                if ours or theirs:
                    record[field] = ours + [entry for entry in theirs if entry not in ours]
            case dict(ours), dict(theirs):
                record[field] = ours | theirs | record[field]
    return json.dumps(record).encode()


def _record(data: bytes) -> dict[str, Any]:
    """Empty if it is damaged."""
    try:
        record = json.loads(data)
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}
