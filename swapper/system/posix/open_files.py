"""An open file can be deleted or replaced here, so there is nothing to wait for."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

OPEN_FILES_STAY = False


def is_in_use(error: OSError) -> bool:
    return False


def patiently(action: Callable[[], T]) -> T:
    return action()
