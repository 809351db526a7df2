"""The snapshot folders that this swapper holds. Any may be deleted, filled or made read-only."""

import contextlib
import errno
import os
from collections.abc import Iterable
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from swapper.cache.records import Record, Snapshot
from swapper.cache.snapshots import files, folders
from swapper.cache.snapshots.index import Index
from swapper.cache.snapshots.tenancy import Tenancy
from swapper.system import locks, presence
from swapper.telemetry.events import Events

Files = tuple[Path, ...]


class Claims:
    """It tells the index what a folder holds whenever that has been taken, or has gone."""

    def __init__(self, tenancy: Tenancy, index: Index, events: Events) -> None:
        self._tenancy = tenancy
        self._root = tenancy.root
        self._index = index
        self._events = events
        self.claiming = anyio.Lock()
        self.undeleted: dict[Files, Record | None] = {}  # still there; the records have no text
        self.loss = ""  # of a folder; said until something is saved again
        self._keys: set[str] = set()  # of the commands whose folders have been asked for
        self._locks: dict[Path, locks.Lock] = {}  # on those that exist
        self._problems: dict[Path, str] = {}  # by the root or a folder

    def __contains__(self, folder: Path) -> bool:
        return folder in self._locks

    def get(self, key: str) -> Path:
        return folders.of_tenant(self._root, key, self._tenancy.id)

    async def take(self, key: str) -> Path:
        """Make and lock the folder for a command's key. Raises OSError."""
        async with self.claiming:
            self._keys.add(key)
            folder = self.get(key)
            self._notice_if_gone(folder)
            if folder not in self._locks:
                folder, lock, found = await run_sync(self._claim, key)
                self._locks[folder] = lock
                self._index.note_scan(folder, found)
        return folder

    async def take_back(self) -> None:
        """Lock the folders that have returned. None is made, as its disk may only be unmounted."""
        for key in list(self._keys):
            folder = self.get(key)
            with contextlib.suppress(OSError):
                if folder not in self._locks and await run_sync(presence.is_folder, folder):
                    await self.take(key)

    def release(self) -> None:
        while self._locks:
            self._locks.popitem()[1].release()
        self._tenancy.release()

    def problem(self, folder: Path | None) -> str:
        """Why nothing could be saved in the folder at the last look. With None, anything amiss."""
        if folder is None:
            return next(iter(self._problems.values()), self.loss)
        return self._problems.get(self._root) or self._problems.get(folder, "")

    async def look(self) -> None:
        """See whether the folders are there and can be written. It writes nothing."""
        known = dict(self._locks)
        own_bytes = self._index.bytes_in("disk")

        def read() -> tuple[dict[Path, str], list[Path]]:
            refusing = [folder for folder in known if not os.access(folder, os.W_OK)]
            found = {path: folders.problem(path, own_bytes) for path in (self._root, *refusing)}
            gone = [folder for folder, lock in known.items() if not lock.is_on(folder)]
            return {path: text for path, text in found.items() if text}, gone

        problems, gone = await run_sync(read, abandon_on_cancel=True)
        before = self._problems
        self._problems = problems
        for folder in gone:
            self._notice_if_gone(folder)
        if problems and self.problem(None) not in before.values():
            self._events.warn(f"Snapshots can't be saved for now: {self.problem(None)}.")
        elif before and not problems:
            self._events.warn("Snapshots can be saved again.")

    def _notice_if_gone(self, folder: Path) -> None:
        if folder in self._locks and not self._locks[folder].is_on(folder):
            self._locks.pop(folder).release()
            self._index.note_scan(folder, [])
            if not self.loss:
                self.loss = f"{folder} was deleted or moved, and the next save makes it again"
                self._events.warn(f"Snapshots are missing: {self.loss}.")

    # These block.

    def scan_strays(self, among: Iterable[Path]) -> list[Snapshot]:
        """The snapshots in those of these folders that no running swapper holds."""
        strays = []
        for folder in among:
            if folder not in self._locks:
                with locks.if_free(folder) as unused:
                    strays += self._scan(folder) if unused else []
        return strays

    def delete(self, paths: Files) -> None:
        """Delete files. Raises OSError, and BlockingIOError where another swapper has moved in."""
        folder = paths[0].parent
        if folder in self._locks:
            files.delete(paths)
        elif any(map(os.path.lexists, paths)):
            with locks.if_free(folder) as unused:
                if not unused:
                    raise BlockingIOError(errno.EAGAIN, "another swapper has it", str(paths[0]))
                files.delete(paths)
                with contextlib.suppress(OSError):
                    folder.rmdir()  # if that was the last

    def move(self, old: Path, snapshot: Snapshot) -> bool:
        """Move a snapshot's files into a folder that is held. Returns whether it could."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            is_stray = old.parent not in self._locks
            if not is_stray or held.enter_context(locks.if_free(old.parent)):
                files.move(old, snapshot)
                if is_stray and not any(old.parent.iterdir()):
                    old.parent.rmdir()
                return True
        return False

    def _claim(self, key: str) -> tuple[Path, locks.Lock, list[Snapshot]]:
        self._tenancy.hold()
        folder = self.get(key)
        folders.make(folder)
        lock = locks.take(folder)
        if lock is None:
            raise BlockingIOError(errno.EAGAIN, "another swapper has it", str(folder))
        try:
            return folder, lock, self._scan(folder)
        except OSError:
            lock.release()
            raise

    def _scan(self, folder: Path) -> list[Snapshot]:
        whole = files.scan(folder)
        if unfinished := tuple(files.unfinished(folder, whole)):
            try:
                files.delete(unfinished)
            except OSError:
                self.undeleted[unfinished] = None
        return whole
