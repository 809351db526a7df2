"""Waiting for a file that can't be deleted or replaced while another program has it open."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

OPEN_FILES_STAY = True
PATIENCE = 5  # seconds for which a virus scanner or an indexer may hold a file up
_IS_MAPPED = 1224  # ERROR_USER_MAPPED_FILE


def is_in_use(error: OSError) -> bool:
    """Replacing an open file is just "denied", and `open` doesn't pass on the cause at all."""
    return isinstance(error, PermissionError) or getattr(error, "winerror", 0) == _IS_MAPPED


def patiently(action: Callable[[], T]) -> T:
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return action()
        except OSError as error:
            if not is_in_use(error) or time.monotonic() >= deadline:
                raise
        time.sleep(0.05)
