"""Two files, which Windows won't delete while they are open.

The holders have one open. The other is the server's input, and has the first one's path.
"""

import msvcrt
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

assert sys.platform == "win32"

_PAUSE = 0.1


def _is_open(file: Path) -> bool:
    """One that nobody has open is deleted."""
    try:
        file.unlink(missing_ok=True)
    except PermissionError:
        return True
    return False


def hold(path: Path) -> int:
    """Closing the descriptor lets go."""
    try:
        return os.open(path, os.O_RDONLY | os.O_CREAT)
    except PermissionError:  # the server is trying to delete it at this moment
        time.sleep(_PAUSE / 2)
        return os.open(path, os.O_RDONLY | os.O_CREAT)


def has_server(path: Path) -> bool:
    return _is_open(path.with_suffix(".server"))


def has_holder(path: Path) -> bool:
    return _is_open(path)


def start_server(
    path: Path, argv: Sequence[str], output: BinaryIO, ready_pipe: int
) -> subprocess.Popen[bytes]:
    """Its last argument is the number for `open_ready_pipe`.

    It has a hidden console of its own, so neither Ctrl-C nor closing this one reaches it.
    """
    handle = msvcrt.get_osfhandle(ready_pipe)
    os.set_handle_inheritable(handle, True)
    with path.with_suffix(".server").open("w+b", buffering=0) as note:
        note.write(os.fsencode(path.absolute()))
        note.seek(0)
        return subprocess.Popen(
            [*argv, str(handle)],
            stdin=note,
            stdout=output,
            stderr=subprocess.STDOUT,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]}),
            creationflags=subprocess.CREATE_NO_WINDOW,
        )


def open_ready_pipe(number: int) -> int:
    """In the server: a descriptor that its children won't inherit."""
    os.set_handle_inheritable(number, False)
    return msvcrt.open_osfhandle(number, os.O_WRONLY | os.O_NOINHERIT)


def wait_for_release() -> None:
    """In the server: return when there is no holder."""
    path = Path(os.fsdecode(sys.stdin.buffer.read()))
    while has_holder(path):
        time.sleep(_PAUSE)
