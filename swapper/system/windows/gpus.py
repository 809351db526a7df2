"""The GPUs that Windows has a driver for. It blocks."""

import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import pywintypes
import win32api

from swapper.system import adapters
from swapper.system.drm import Node

assert sys.platform == "win32"

# This changes whenever a driver is installed.
DRIVER_FILES = (Path(os.environ["SYSTEMROOT"], "System32/DriverStore/FileRepository"),)


def nodes() -> list[Node]:
    return adapters.nodes_of(_adapters())


def _adapters() -> Iterator[tuple[str, str]]:
    for index in itertools.count():
        try:
            adapter = win32api.EnumDisplayDevices(None, index)
        except pywintypes.error:  # there is no other sign of the list's end
            return
        yield adapter.DeviceID, adapter.DeviceString


def has_rocm() -> bool:
    """AMD's HIP SDK sets this variable."""
    return bool(os.environ.get("HIP_PATH"))


def why_closed() -> str | None:
    """Windows lets every user use its GPUs."""
    return None
