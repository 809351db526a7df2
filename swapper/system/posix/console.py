"""A terminal, and the signal that it shares with a request to reload."""

import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

assert sys.platform != "win32"

END_OF_INPUT = "Ctrl-D"

write = os.write


def prepare() -> None:
    """A terminal needs nothing."""


def path_meant(typed: Path) -> Path:
    """The shell has done all that there is to do."""
    return typed


def paths_meant(typed: Path) -> list[Path]:
    return [typed]


def is_broken_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError)


def note_hangups(hangups: list[int]) -> Callable[[], object]:
    """From now on SIGHUP is only added to the list. Returns a function that undoes this."""
    before = signal.signal(signal.SIGHUP, lambda number, frame: hangups.append(number))
    return lambda: signal.signal(signal.SIGHUP, before)
