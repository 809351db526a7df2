"""Reading files into the page cache ahead of their use. It blocks."""

import contextlib
import os
import resource
from collections.abc import Callable, Iterable
from pathlib import Path

from swapper.config.units import MIB

CHUNK = 4 * MIB


def size_of(paths: Iterable[Path]) -> int:
    with contextlib.suppress(OSError):
        return sum(path.stat().st_size for path in paths)
    return 0


def _is_cached(descriptor: int, offset: int) -> bool:
    """By a read that may not wait, which only Linux has.

    It starts the disk all the same, and a fast one may be done in time, so its blocks are counted.
    """
    with contextlib.suppress(OSError, AttributeError):
        blocks = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
        was_read = os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
        return bool(was_read) and resource.getrusage(resource.RUSAGE_THREAD).ru_inblock == blocks
    return False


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
                    count += len(os.pread(file.fileno(), CHUNK, offset))
    return count
