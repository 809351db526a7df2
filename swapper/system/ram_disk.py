"""Whether snapshots can lie in RAM on this system, and clearing away their folders there."""

import sys
from pathlib import Path

if sys.platform == "win32":
    FOLDER_PREFIX = "swapper-snapshots-"
    WHY_NONE = "Windows has no folder in RAM for them, and none is saved ahead of a swap"

    def remove(folder: Path) -> None:
        """None is ever made."""

    def sweep(base: Path) -> None:
        """None is ever left."""
else:
    from swapper.system.watchdog import FOLDER_PREFIX, remove, sweep

    WHY_NONE = ""

__all__ = ["FOLDER_PREFIX", "WHY_NONE", "remove", "sweep"]
