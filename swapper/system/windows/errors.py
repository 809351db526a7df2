"""pywin32's errors as the OSError that the rest of swapper expects."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import pywintypes


@contextlib.contextmanager
def as_os_error(path: Path | None = None) -> Iterator[None]:
    """Python chooses the subclass, such as FileNotFoundError, by Windows' code."""
    try:
        yield
    except pywintypes.error as error:
        name = str(path) if path else None
        raise OSError(0, error.strerror.rstrip("."), name, error.winerror) from None
