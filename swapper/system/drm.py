"""The GPUs that Linux has a driver for, whether or not swapper can read their memory. It blocks."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from swapper.system import presence

_INTEL_DRIVERS = ("i915", "xe")
_OTHER_DRIVERS = ("nvidia", "nouveau", "asahi")  # amdgpu is read by itself
_BESIDE_INTEL_CPU = ":00:02.0"  # the PCI address that Intel's integrated GPUs always have
INTEL_INTEGRATED = "intel"
INTEL_CARD = re.compile(r"\b(DG\d|BMG|A\d{2,3}M?|B[5-9]\d{1,2}|Data Center)\b")  # in a description


@dataclass(frozen=True)
class Node:
    name: str  # intel, intel-arc, or else that of its driver
    is_integrated: bool
    model: str  # its PCI id


def read() -> list[Node]:
    nodes = []
    for device in sorted(Path("/sys/class/drm").glob("renderD*/device")):
        with contextlib.suppress(OSError):
            driver = (device / "driver").readlink().name
            if driver in (*_INTEL_DRIVERS, *_OTHER_DRIVERS):
                nodes.append(_node(driver, device.resolve()))
    return nodes


def _node(driver: str, folder: Path) -> Node:
    if not presence.exists(folder / "device"):  # only PCI devices have an id
        return Node(driver, True, "")
    model = (folder / "device").read_text().strip()
    if driver not in _INTEL_DRIVERS:
        return Node(driver, False, model)
    if folder.name.endswith(_BESIDE_INTEL_CPU):
        return Node(INTEL_INTEGRATED, True, model)
    return Node("intel-arc", False, model)


def closed_files() -> list[Path]:
    """The GPUs' device files that this user may not open."""
    files = sorted(Path("/dev/dri").glob("renderD*"))
    return [file for file in files if not os.access(file, os.R_OK | os.W_OK)]
