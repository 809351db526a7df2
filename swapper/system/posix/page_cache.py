"""Asking whether a part of a file is in the page cache."""

import contextlib
import os
import resource
import sys

assert sys.platform != "win32"


def is_cached(descriptor: int, offset: int) -> bool:
    """By a read that may not wait, which only Linux has.

    It starts the disk all the same, and a fast one may be done in time, so its blocks are counted.
    """
    with contextlib.suppress(OSError, AttributeError):
        blocks = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
        was_read = os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
        return bool(was_read) and resource.getrusage(resource.RUSAGE_THREAD).ru_inblock == blocks
    return False
