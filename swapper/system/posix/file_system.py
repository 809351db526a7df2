"""Files that are private by their mode, and may have any name."""

import grp
import os
import shlex
import stat
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

assert sys.platform != "win32"


PROGRAM_SUFFIX = ""
_GROUP_MAY_LOOK = stat.S_IRGRP | stat.S_IXGRP


def is_valid_name(name: str) -> bool:
    return True


def create_private(path: Path) -> BinaryIO:
    """A file to write, which only this user can read."""
    return open(path, "wb", opener=lambda name, mode: os.open(name, mode, 0o600))


def make_private_folder(path: Path) -> None:
    """A folder that only this user can enter, with those above it. One that exists stays as is."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)


def delete_together(paths: Iterable[Path]) -> None:
    """Those that exist, in order."""
    for path in paths:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file that another program has written is on the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def stamp(path: Path) -> tuple[int, ...]:
    """The change time is there because `cp -p` keeps the inode and may keep the rest."""
    facts = path.stat()
    return facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns, facts.st_ino


def is_on_read_only_disk(path: Path) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)


def group_of(path: Path) -> str:
    number = path.stat().st_gid
    try:
        return grp.getgrgid(number).gr_name
    except KeyError:
        return str(number)


def how_to_get_into(folder: Path) -> str:
    """What this user must do to read a folder that is closed to them, as a clause."""
    facts = folder.stat()
    commands = []
    if facts.st_mode & _GROUP_MAY_LOOK != _GROUP_MAY_LOOK:
        commands.append(f"`sudo chmod g+rx {shlex.quote(str(folder))}`")
    if facts.st_gid in (os.getegid(), *os.getgroups()):
        return f"run {commands[0]}" if commands else f"check the owner of {folder}"
    commands.append(f"`sudo usermod -aG {shlex.quote(group_of(folder))} $USER`")
    return f"run {' and '.join(commands)}, and then log in again"
