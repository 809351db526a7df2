"""A named pipe, which the holders have open for writing, and which is the server's input."""

import contextlib
import errno
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

assert sys.platform != "win32"


def hold(pipe: Path) -> int:
    """Closing the descriptor lets go."""
    with contextlib.suppress(FileExistsError):
        os.mkfifo(pipe, 0o600)
    return os.open(pipe, os.O_RDWR)


def has_server(pipe: Path) -> bool:
    try:
        os.close(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))
    except OSError as error:
        return error.errno not in (errno.ENXIO, errno.ENOENT, errno.ENOTDIR, errno.EACCES)
    return True


def has_holder(pipe: Path) -> bool:
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reading:
        return reading.read(1) != b""


def start_server(
    pipe: Path, argv: Sequence[str], output: BinaryIO, ready_pipe: int
) -> subprocess.Popen[bytes]:
    """Its last argument is the number for `open_ready_pipe`. Ctrl-C doesn't reach it."""
    with pipe.open("rb") as reading:
        return subprocess.Popen(
            [*argv, str(ready_pipe)],
            stdin=reading,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=[ready_pipe],
            start_new_session=True,
        )


def open_ready_pipe(number: int) -> int:
    """In the server: a descriptor that its children won't inherit."""
    os.set_inheritable(number, False)
    return number


def wait_for_release() -> None:
    """In the server: return when there is no holder."""
    while os.read(0, 4096):
        pass
