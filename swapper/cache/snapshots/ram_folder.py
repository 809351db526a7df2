"""This swapper's folder in a file system that lies in RAM. Everything here blocks."""

import os
import secrets
import shutil
from pathlib import Path

from swapper.cache.snapshots import folders
from swapper.config.units import MIB, format_size
from swapper.system import locks, presence, ram_disk

SMALLEST_USEFUL = 256 * MIB  # a container's default of 64 MiB is left to the programs that need it


class RamFolder:
    def __init__(self, base: Path) -> None:
        self.base = base
        self.path = base / f"{ram_disk.FOLDER_PREFIX}{secrets.token_hex(4)}"
        self._lock: locks.Lock | None = None

    def room(self, wanted: int | None, own_bytes: int) -> tuple[int, str]:
        """What the file system could hold, and what is wrong with it, if anything."""
        if ram_disk.WHY_NONE:
            return 0, ram_disk.WHY_NONE
        other = "name another folder in snapshots.memoryDir"
        if not (presence.is_folder(self.base) and os.access(self.base, os.W_OK | os.X_OK)):
            cause = f"{self.base} is not a folder that swapper may write in"
            return 0, f"{cause}. Set snapshots.memory to 0, or {other}"
        space = shutil.disk_usage(self.base)
        room = max(0, own_bytes + space.free - folders.reserve_of(space.total))
        if space.total >= (wanted or SMALLEST_USEFUL):
            return room, ""
        cause = f"{self.base} holds only {format_size(space.total)}"
        fix = f"Enlarge it (in Docker, with --shm-size), or {other}"
        return room if space.total >= SMALLEST_USEFUL else 0, f"{cause}. {fix}"

    def is_gone(self) -> bool:
        return self._lock is not None and not self._lock.is_on(self.path)

    def part_for(self, folder: Path) -> Path:
        """Each folder on the disk has its own, so that a container sees only its own caches."""
        if self._lock is None or self.is_gone():
            self.path.mkdir(mode=0o700)  # one that exists is somebody else's
            self._unlock()
            self._lock = locks.take(self.path)
        (part := self.path / folder.name).mkdir(exist_ok=True)
        part.chmod(0o755)
        return part

    def remove(self) -> None:
        if self._lock is not None:
            ram_disk.remove(self.path)
        self._unlock()

    def _unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None
