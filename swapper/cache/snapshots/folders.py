"""The folders of snapshots: which are swapper's, who may use each, and what is wrong with one.

Each swapper has a folder for each of its model commands, `COMMAND-TENANT`, where that command's
server saves slots. It holds a lock on those that it uses. The roots that a config has had are noted
in `snapshot-dirs/` in the state folder, so that forgetting reaches them all.
Everything here blocks.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path

import msgspec

from swapper.config.units import GIB, format_size
from swapper.system import presence
from swapper.system.file_system import is_on_read_only_disk, make_private_folder
from swapper.system.hashing import digest
from swapper.system.storage import state_home, write_atomically

LARGEST_RESERVE = 4 * GIB
_NAME = re.compile(r"[0-9a-f]{16}(-[0-9a-f]{8}|\.\d+)?")


def under(root: Path) -> list[Path]:
    """The folders in a root that swapper may have made. Raises OSError if that can't be told."""
    try:
        named = [path for path in root.iterdir() if _NAME.fullmatch(path.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [path for path in named if presence.is_folder(path) and not path.is_symlink()]


def of_tenant(root: Path, key: str, tenant_id: str) -> Path:
    return root / f"{key}-{tenant_id}"


def key_of(folder: Path) -> str:
    """The key of the command that the folder is for."""
    return folder.name[:16]


def tenant_of(folder: Path) -> str:
    """The id of the folder's tenant. Earlier releases' folders, `KEY` and `KEY.1`, have none."""
    return folder.name.partition("-")[2]


def make(folder: Path) -> None:
    make_private_folder(folder.parent)
    make_private_folder(folder)


def let_others_write(folder: Path) -> bool:
    """Open a folder to a container's user, who mounts it. The folder above keeps the rest out."""
    try:
        folder.parent.chmod(0o700)
        folder.chmod(0o777)
    except OSError:
        return False
    return True


def reserve_of(total: int) -> int:
    """The bytes that snapshots leave to other programs, on a file system of this size."""
    return min(total // 10, LARGEST_RESERVE)


def spare_space(folder: Path) -> int:
    """Free bytes beyond the disk's reserve; negative when already within it."""
    try:
        disk = shutil.disk_usage(_nearest_existing(folder))
    except OSError:
        return 0
    return disk.free - reserve_of(disk.total)


def problem(folder: Path, own_bytes: int) -> str:
    """Why nothing can be saved there now, if so. Snapshots of `own_bytes` could make way."""
    existing = _nearest_existing(folder)
    try:
        if not presence.is_folder(existing):
            return f"{folder} can't be written, as {existing} is not a folder"
        if is_on_read_only_disk(existing):
            return f"{folder} can't be written, as its disk is read-only"
    except OSError as error:
        return f"{folder} can't be written ({error.strerror})"
    if not os.access(existing, os.W_OK | os.X_OK):
        subject = "it" if existing == folder else existing
        return f"{folder} can't be written, as {subject} is read-only (permission denied)"
    if spare_space(existing) + own_bytes <= 0:
        with contextlib.suppress(OSError):
            reserve = format_size(reserve_of(shutil.disk_usage(existing).total))
            return f"the disk of {folder} is full: snapshots keep off its last {reserve}"
        return f"the disk of {folder} can't be reached"
    return ""


def _nearest_existing(folder: Path) -> Path:
    """A drive that is not connected has no folder that exists, so it stands for itself."""
    paths = (folder, *folder.parents)
    return next(filter(os.path.lexists, paths), paths[-1])


class _Roots(msgspec.Struct):
    version: int
    roots: list[str]


def roots_used_by(config_name: str, now_in_use: Path | None) -> list[Path]:
    """Every root that this config has had, as it may no longer name one that holds prompts."""
    note = state_home() / "snapshot-dirs" / digest(config_name)
    known = _roots_in(note)
    if now_in_use and str(now_in_use) not in known:
        known.append(str(now_in_use))
        with contextlib.suppress(OSError):  # the learned figures will warn of that folder
            make_private_folder(note.parent)
            write_atomically(note, msgspec.json.encode(_Roots(1, known)))
    return list(map(Path, known))


def roots_of_all_configs() -> list[Path]:
    """Every root that any of this user's configs has had, and that can still be entered."""
    with contextlib.suppress(OSError):
        notes = (state_home() / "snapshot-dirs").iterdir()
        roots = (root for note in notes for root in _roots_in(note))
        return [Path(root) for root in roots if os.access(root, os.R_OK | os.X_OK)]
    return []


def _roots_in(note: Path) -> list[str]:
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode(note.read_bytes(), type=_Roots).roots
    return []
