"""A console, made to take what a terminal does: UTF-8, and escape sequences for colours."""

import contextlib
import errno
import io
import sys
from collections.abc import Callable
from pathlib import Path

import pywintypes
import win32api
import win32con
import win32console

END_OF_INPUT = "Ctrl-Z and Enter"
_ESCAPE_SEQUENCES = 4  # ENABLE_VIRTUAL_TERMINAL_PROCESSING


def prepare() -> None:
    # Children inherit this. One that lacks a DLL would otherwise wait for a click in a dialog.
    win32api.SetErrorMode(win32con.SEM_FAILCRITICALERRORS | win32con.SEM_NOOPENFILEERRORBOX)
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe or a file would get the ANSI code page
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    for number in (win32console.STD_OUTPUT_HANDLE, win32console.STD_ERROR_HANDLE):
        with contextlib.suppress(pywintypes.error):  # it is no console
            if screen := win32console.GetStdHandle(number):
                screen.SetConsoleMode(screen.GetConsoleMode() | _ESCAPE_SEQUENCES)


def write(descriptor: int, data: memoryview, /) -> int:
    """As `os.write`, whose UTF-8 a console would read in its own code page."""
    with open(descriptor, "wb", buffering=0, closefd=False) as output:
        return output.write(data)


def path_meant(typed: Path) -> Path:
    r"""What a path on the command line stands for. Raises ValueError.

    The shells leave `~` to the program. Tab completes a folder as 'D:\My Models\', whose last
    backslash turns the closing quote into text, so that all later arguments join the path.
    """
    path, _, swallowed = str(typed).partition('"')
    if swallowed:
        cause = "a backslash before a closing quote joins all that follows to the path"
        raise ValueError(f"{typed}: {cause}. Remove the backslash after {path}")
    if Path(path).parts[:1] == ("~",):
        return Path(path).expanduser()
    return Path(path)


def paths_meant(typed: Path) -> list[Path]:
    """The same where there may be several, as the shells leave `*` and `?` to the program too."""
    path = path_meant(typed)
    pattern = str(path).removeprefix(path.anchor)
    if "*" not in pattern and "?" not in pattern:
        return [path]
    found = sorted(Path(path.anchor).glob(pattern.replace("[", "[[]")))
    if not found:
        raise ValueError(f"nothing matches {path}. Check the path")
    return found


def is_broken_pipe(error: OSError) -> bool:
    """The C library reports a write to one as an invalid argument."""
    is_invalid_write = error.errno == errno.EINVAL and error.filename is None
    return is_invalid_write or isinstance(error, BrokenPipeError)


def note_hangups(hangups: list[int]) -> Callable[[], object]:
    """Windows has no SIGHUP."""
    return lambda: None
