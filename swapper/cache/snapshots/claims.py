"""The snapshot folders that this swapper holds. Any may be deleted, filled or made read-only."""

import contextlib
import errno
import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from swapper.cache.records import Record, Snapshot
from swapper.cache.snapshots import files, folders
from swapper.telemetry.events import Events

Files = tuple[Path, ...]


class Claims:
    def __init__(
        self, root: Path, on_change: Callable[[Path, list[Snapshot]], None], events: Events
    ) -> None:
        """`on_change` hears what a folder holds whenever it has been taken, or has gone."""
        self._root, self._on_change, self._warn = root, on_change, events.warn
        self.claiming = anyio.Lock()
        self.undeleted: dict[Files, Record | None] = {}  # due for deletion, and still there
        self.loss = ""  # of a folder; said until something is saved again
        self.maker = ""  # this swapper, as its snapshots name it
        self._presence: int | None = None
        self._folders: dict[str, Path] = {}  # by command key
        self._locks: dict[Path, int] = {}  # on those that exist
        self._problems: dict[Path, str] = {}  # by the root or a folder

    def __contains__(self, folder: Path) -> bool:
        return folder in self._locks

    def get(self, key: str) -> Path:
        return self._folders.get(key) or self._root / key

    async def take(self, key: str) -> Path:
        """Raises OSError if it can't be made."""
        async with self.claiming:
            folder = self._folders.setdefault(key, self._root / key)
            self._notice_if_gone(folder)
            if folder not in self._locks:
                folder, descriptor, found = await run_sync(self._claim, key, folder)
                self._folders[key], self._locks[folder] = folder, descriptor
                self._on_change(folder, found)
        return folder

    async def take_back(self) -> None:
        """Those that have returned. None is made anew, as its disk may only be unmounted."""
        for key, folder in list(self._folders.items()):
            with contextlib.suppress(OSError):
                if folder not in self._locks and await anyio.Path(folder).is_dir():
                    await self.take(key)

    def release(self) -> None:
        while self._locks:
            os.close(self._locks.popitem()[1])
        if self._presence is not None:
            with contextlib.suppress(OSError):
                (self._root / f".running-{self.maker}").unlink()
            os.close(self._presence)

    def problem(self, folder: Path | None) -> str:
        """Why nothing could be saved in it at the last look. With no folder, anything amiss."""
        if folder is None:
            return next(iter(self._problems.values()), self.loss)
        return self._problems.get(self._root) or self._problems.get(folder, "")

    async def look(self, own_bytes: int) -> None:
        """See whether the folders are there and can be written. It writes nothing."""
        known = dict(self._locks)

        def read() -> tuple[dict[Path, str], list[Path]]:
            refusing = [folder for folder in known if not os.access(folder, os.W_OK)]
            found = {path: folders.problem(path, own_bytes) for path in (self._root, *refusing)}
            gone = [folder for folder, lock in known.items() if folders.is_gone(folder, lock)]
            return {path: text for path, text in found.items() if text}, gone

        problems, gone = await run_sync(read, abandon_on_cancel=True)
        before, self._problems = self._problems, problems
        for folder in gone:
            self._notice_if_gone(folder)
        if problems and self.problem(None) not in before.values():
            self._warn(f"Snapshots can't be saved for now: {self.problem(None)}.")
        elif before and not problems:
            self._warn("Snapshots can be saved again.")

    def _notice_if_gone(self, folder: Path) -> None:
        if folder in self._locks and folders.is_gone(folder, self._locks[folder]):
            os.close(self._locks.pop(folder))
            self._on_change(folder, [])
            if not self.loss:
                self.loss = f"{folder} was deleted or moved, and the next save makes it again"
                self._warn(f"Snapshots are missing: {self.loss}.")

    # These block.

    def scan_strays(self, roots: Iterable[Path]) -> list[Snapshot]:
        """The snapshots in folders that no running swapper holds."""
        strays = []
        for folder in (folder for root in roots for folder in folders.under(root)):
            if folder not in self._locks:
                with folders.locked(folder) as unused:
                    strays += self._scan(folder) if unused else []
        return strays

    def delete(self, paths: Files) -> None:
        """Raises OSError, and BlockingIOError where another swapper has moved in."""
        folder = paths[0].parent
        if folder in self._locks:
            files.delete(paths)
        elif any(map(os.path.lexists, paths)):
            with folders.locked(folder) as unused:
                if not unused:
                    raise BlockingIOError(errno.EAGAIN, "another swapper has it", str(paths[0]))
                files.delete(paths)
                with contextlib.suppress(OSError):
                    folder.rmdir()  # if that was the last

    def move(self, old: Path, snapshot: Snapshot) -> bool:
        """Returns whether it could. Its new folder must be one of those that are held."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            is_stray = old.parent not in self._locks
            if not is_stray or held.enter_context(folders.locked(old.parent)):
                files.move(old, snapshot)
                if is_stray and not any(old.parent.iterdir()):
                    old.parent.rmdir()
                return True
        return False

    def recover_own(self) -> None:
        """Take this swapper's snapshots out of the folders that another one has started with."""
        taken = []
        for folder in folders.under(self._root):
            with folders.locked(folder) as unused:
                taken += [] if unused else [folder]
        if taken:
            self._show_presence()
        for folder in taken:
            if own := self._own_in(folder):
                target, descriptor = self._lock_first_free(folders.key_of(folder), [])
                _move_all(own, target)
                os.close(descriptor)

    def _show_presence(self) -> None:
        """Two that have the same config and address, as containers may, must still differ."""
        name, numbers = self.maker, itertools.count(1)
        with contextlib.suppress(OSError):  # on a read-only disk nothing is moved either
            while self._presence is None:
                (mark := self._root / f".running-{self.maker}").touch(0o600)
                if (presence := folders.lock(mark)) is None:
                    self.maker = f"{name}.{next(numbers)}"
                self._presence = presence

    def _own_in(self, folder: Path) -> list[Snapshot]:
        return [snapshot for snapshot in files.scan(folder) if snapshot.maker == self.maker]

    def _claim(self, key: str, earlier: Path) -> tuple[Path, int, list[Snapshot]]:
        folders.make(earlier)
        self._show_presence()
        siblings = [folder for folder in folders.under(self._root) if folders.key_of(folder) == key]
        own = {folder: self._own_in(folder) for folder in siblings} if len(siblings) > 1 else {}
        best = sorted(filter(own.get, own), key=lambda folder: -len(own[folder]))
        folder, descriptor = self._lock_first_free(key, [*best, earlier])
        try:
            _move_all([s for other in best if other != folder for s in own[other]], folder)
            return folder, descriptor, self._scan(folder)
        except OSError:
            os.close(descriptor)
            raise

    def _lock_first_free(self, key: str, preferred: list[Path]) -> tuple[Path, int]:
        others = (self._root / (f"{key}.{n}" if n else key) for n in itertools.count())
        for folder in itertools.chain(preferred, others):
            folders.make(folder)
            if (descriptor := folders.lock(folder)) is not None:
                return folder, descriptor
        raise AssertionError("unreachable")

    def _scan(self, folder: Path) -> list[Snapshot]:
        whole = files.scan(folder)
        if unfinished := tuple(files.unfinished(folder, whole)):
            try:
                files.delete(unfinished)
            except OSError:
                self.undeleted[unfinished] = None
        return whole


def _move_all(snapshots: list[Snapshot], folder: Path) -> None:
    for snapshot in snapshots:
        with contextlib.suppress(OSError):
            files.move(snapshot.path, replace(snapshot, path=folder / snapshot.path.name))
