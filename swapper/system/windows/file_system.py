"""Files that are private by their access lists, with Windows' rules for names and times."""

import contextlib
import functools
import msvcrt
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import pywintypes
import win32api
import win32con
import win32file
import win32security

from swapper.system import presence
from swapper.system.windows.errors import as_os_error

assert sys.platform == "win32"


PROGRAM_SUFFIX = ".exe"
_INVALID_NAME = re.compile(
    r'[<>:"\\|?*]|[. ]$|^(CON|PRN|AUX|NUL|COM\d|LPT\d) *(\.|$)', re.IGNORECASE
)
_READ_ONLY_VOLUME = 0x80000
_SHARED = win32con.FILE_SHARE_READ | win32con.FILE_SHARE_WRITE


def is_valid_name(name: str) -> bool:
    """Whether a file can have this name, and it means neither a path nor a device."""
    return not _INVALID_NAME.search(name)


def create_private(path: Path) -> BinaryIO:
    """A file to write, which only this user can read."""
    with as_os_error(path):
        handle = win32file.CreateFile(
            str(path),
            win32con.GENERIC_WRITE,
            _SHARED,
            _only_for_this_user(inherited=False),
            win32con.CREATE_ALWAYS,
            win32con.FILE_ATTRIBUTE_NORMAL,
            None,
        )
    return os.fdopen(msvcrt.open_osfhandle(int(handle.Detach()), os.O_NOINHERIT), "wb")


def make_private_folder(path: Path) -> None:
    """A folder that only this user can enter, with those above it. One that exists stays as is.

    What any program makes in it is private too.
    """
    if presence.is_folder(path):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with as_os_error(path):
            win32file.CreateDirectoryW(str(path), _only_for_this_user(inherited=True))
    except FileExistsError:
        if not presence.is_folder(path):
            raise


def _only_for_this_user(*, inherited: bool) -> Any:
    """Full access for the user and the system, and nothing from the folder above.

    The user is named, as what an elevated process makes is owned by all administrators.
    """
    flags = "OICI" if inherited else ""
    rules = f"D:P(A;{flags};FA;;;{_user()})(A;{flags};FA;;;SY)"
    attributes: Any = pywintypes.SECURITY_ATTRIBUTES()
    attributes.bInheritHandle = False
    attributes.SECURITY_DESCRIPTOR = (
        win32security.ConvertStringSecurityDescriptorToSecurityDescriptor(
            rules, win32security.SDDL_REVISION_1
        )
    )
    return attributes


@functools.cache
def _user() -> str:
    token = win32security.OpenProcessToken(win32api.GetCurrentProcess(), win32con.TOKEN_QUERY)
    user, _ = win32security.GetTokenInformation(token, win32security.TokenUser)
    return str(win32security.ConvertSidToStringSid(user))


def delete_together(paths: Iterable[Path]) -> None:
    """All that exist, or none if one is in use. A file that is marked goes when it is closed."""
    with contextlib.ExitStack() as opened, contextlib.ExitStack() as marks:
        for path in paths:
            with contextlib.suppress(FileNotFoundError), as_os_error(path):
                handle = _open(path, win32con.DELETE, win32file.FILE_FLAG_OPEN_REPARSE_POINT)
                opened.callback(handle.Close)
                _mark_for_deletion(handle, True)
                marks.callback(_mark_for_deletion, handle, False)
        marks.pop_all()


def _mark_for_deletion(handle: Any, is_doomed: bool) -> None:
    win32file.SetFileInformationByHandle(handle, win32file.FileDispositionInfo, is_doomed)


def _open(path: Path, access: int, flags: int) -> Any:
    """A handle that is in no other program's way."""
    sharing = _SHARED | win32con.FILE_SHARE_DELETE
    return win32file.CreateFile(
        str(path), access, sharing, None, win32con.OPEN_EXISTING, flags, None
    )


def sync(path: Path) -> None:
    """Wait until a file that another program has written is on the disk.

    That takes the right to write, which a reader may withhold. Then the system is left to it.
    """
    with contextlib.suppress(PermissionError), path.open("r+b") as file:
        os.fsync(file.fileno())


def stamp(path: Path) -> tuple[int, ...]:
    """`st_ctime` is the time of creation here, so the time of the last change is asked for."""
    stat = path.stat()
    also_folders = win32con.FILE_FLAG_BACKUP_SEMANTICS
    with as_os_error(path), contextlib.closing(_open(path, 0, also_folders)) as handle:
        times = win32file.GetFileInformationByHandleEx(handle.handle, win32file.FileBasicInfo)
    changed_ns = round(times["ChangeTime"].timestamp() * 1000) * 1_000_000
    return stat.st_size, stat.st_mtime_ns, changed_ns, stat.st_ino % 2**64  # ReFS has 128 bits


def is_on_read_only_disk(path: Path) -> bool:
    with contextlib.suppress(pywintypes.error):  # some virtual drives have no such facts
        flags = win32api.GetVolumeInformation(win32file.GetVolumePathName(str(path)))[3]
        return bool(flags & _READ_ONLY_VOLUME)
    return False


def how_to_get_into(folder: Path) -> str:
    """What this user must do to read a folder that is closed to them, as a clause."""
    return f"let this user read {folder}, under Security in its properties"
