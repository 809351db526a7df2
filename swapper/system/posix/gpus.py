"""The GPUs that Linux has a driver for. It blocks."""

import os
import sys
from pathlib import Path

from swapper.system import drm
from swapper.system.posix import file_system

assert sys.platform != "win32"

# These change whenever a driver or a library is installed.
DRIVER_FILES = (Path("/etc/ld.so.cache"), Path("/usr/share/vulkan/icd.d"))


def nodes() -> list[drm.Node]:
    return drm.read()


def has_rocm() -> bool:
    return os.access("/opt/rocm", os.X_OK)


def why_closed() -> str | None:
    """Why this user can't use a GPU that is there, if so."""
    closed = drm.closed_files()
    if not closed:
        return None
    fix = f"join the group {file_system.group_of(closed[0])}, and log in again"
    return f"this user may not open {closed[0]} ({fix})"
