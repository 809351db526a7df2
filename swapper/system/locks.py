"""Locks between processes, which end with their holder. Everything here blocks.

`take` holds a file or folder that exists, `turn` waits for a folder, and `lock_file` is the lock
that other programs take on a file that exists only for that.
"""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.platform == "win32":
    from swapper.system.windows.locks import Lock, lock_file, take, turn
else:
    from swapper.system.posix.locks import Lock, lock_file, take, turn

__all__ = ["Lock", "if_free", "lock_file", "take", "turn"]


@contextlib.contextmanager
def if_free(path: Path) -> Iterator[bool]:
    """Hold a file or folder unless another process does, and say whether it is held."""
    lock = take(path)
    try:
        yield lock is not None
    finally:
        if lock is not None:
            lock.release()
