"""How much RAM some processes hold. It blocks."""

import contextlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

import psutil

if sys.platform == "win32":
    from swapper.system.windows.resident import MAPPED_COUNTS_AS_FREE, mapped_bytes
else:
    from swapper.system.posix.resident import MAPPED_COUNTS_AS_FREE, mapped_bytes


class Resident(NamedTuple):
    private: int
    mapped: int  # pages of files, which the system can drop and read again

    @property
    def taken(self) -> int:
        """The part that the system doesn't count as free."""
        return self.private if MAPPED_COUNTS_AS_FREE else self.private + self.mapped


def held_by(processes: Sequence[psutil.Process]) -> Resident:
    private = 0
    mapped = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            info = process.memory_info()
            in_files = mapped_bytes(process.pid, info)
            private += info.rss - in_files
            mapped += in_files
    return Resident(private, mapped)
