"""Reading files into the page cache ahead of their use. It blocks."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from swapper.config.units import MIB

if sys.platform == "win32":
    from swapper.system.windows.page_cache import is_cached as _is_cached
else:
    from swapper.system.posix.page_cache import is_cached as _is_cached

CHUNK = 4 * MIB


def size_of(paths: Iterable[Path]) -> int:
    with contextlib.suppress(OSError):
        return sum(path.stat().st_size for path in paths)
    return 0


def warm(paths: Iterable[Path], is_wanted: Callable[[], bool]) -> int:
    """Returns the bytes that had to be read. posix_fadvise would stop at the readahead window."""
    count = 0
    for path in paths:
        with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            for offset in range(0, size, CHUNK):
                if not is_wanted():
                    return count
                if not _is_cached(file.fileno(), min(offset + CHUNK, size) - 1):
                    file.seek(offset)
                    count += len(file.read(CHUNK))
    return count
