"""The GPUs that Linux has a driver for. It blocks."""

import os
from pathlib import Path

from swapper.system import drm

# These change whenever a driver or a library is installed.
DRIVER_FILES = (Path("/etc/ld.so.cache"), Path("/usr/share/vulkan/icd.d"))


def nodes() -> list[drm.Node]:
    return drm.read()


def has_rocm() -> bool:
    return os.access("/opt/rocm", os.X_OK)
