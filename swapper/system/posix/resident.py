"""The part of a process's RAM that is pages of files."""

from typing import Any

MAPPED_COUNTS_AS_FREE = True


def mapped_bytes(pid: int, memory_info: Any) -> int:
    """macOS doesn't tell."""
    return int(getattr(memory_info, "shared", 0))
