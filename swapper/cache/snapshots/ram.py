"""The RAM tier: snapshots' files in a tmpfs, and the count of every byte that they take there.

A server reads and writes only in the folder that it was started with, which is on the disk. So for
each save and restore, a link there leads to the file in RAM.
"""

import contextlib
import os
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from swapper.cache.records import Snapshot
from swapper.cache.snapshots import files
from swapper.cache.snapshots.ram_folder import RamFolder
from swapper.memory.accountant import Accountant
from swapper.system.storage import create_private, new_snapshot_path, stamps
from swapper.telemetry.jobs import Jobs

WATCH_INTERVAL = 0.004  # of a file that is being written


@dataclass(eq=False)
class RamFile:
    path: Path
    room: int  # that is set aside for it
    size: int = 0
    stamp: object = None
    users: int = 0
    is_dropped: bool = False
    is_cut: bool = False  # it outgrew the tier while it was written


class RamTier:
    def __init__(self, base: Path, jobs: Jobs, accountant: Accountant) -> None:
        self._accountant = accountant
        self.folder, self._start = RamFolder(base), jobs.start
        self.limit, self.problem = 0, ""
        self._files: dict[str, RamFile] = {}  # by name, until they are really gone
        self._making = anyio.Lock()
        self._freed = anyio.Event()

    @property
    def is_unusable(self) -> bool:
        return bool(self.problem) and not self.limit

    @property
    def size(self) -> int:
        return sum(file.size for file in self._files.values())

    @property
    def reserved(self) -> int:
        return sum(file.room for file in self._files.values())

    @property
    def kept(self) -> int:
        """What will be reserved once the dropped files are gone."""
        return sum(file.room for file in self._files.values() if not file.is_dropped)

    async def part_for(self, folder: Path) -> Path:
        """Raises OSError."""
        async with self._making:
            return await run_sync(self.folder.part_for, folder)

    async def settle(self) -> None:
        """Wait until the files that have been dropped are gone."""
        while any(file.is_dropped for file in self._files.values()):
            await self._freed.wait()

    @contextlib.asynccontextmanager
    async def receiving(
        self, snapshot: Snapshot, *, for_others: bool
    ) -> AsyncIterator[tuple[Path, RamFile]]:
        """A link for the server to write to. Raises OSError. Unless accepted, drop the file."""
        folder, name = snapshot.path.parent, snapshot.path.name
        file = self._files[name] = RamFile(self.folder.path / folder.name / name, snapshot.size)
        with self._using(file):
            await self.part_for(folder)
            create_private(file.path).close()
            file.path.chmod(0o666 if for_others else 0o600)
            async with _linked(file.path, folder) as link:
                self._start("watching a snapshot grow", self._watch, file, done := anyio.Event())
                try:
                    yield link, file
                finally:
                    done.set()

    async def _watch(self, file: RamFile, done: anyio.Event) -> None:
        """Its size was only a guess, and nothing can stop the server once it has begun."""
        with self._using(file), contextlib.suppress(OSError):
            while not done.is_set():
                if file.is_cut or not self._let_grow(file, file.path.stat().st_size):
                    file.is_cut = True
                    await run_sync(os.truncate, file.path, 0)
                    self._set_size(file, 0)
                with anyio.move_on_after(WATCH_INTERVAL):
                    await done.wait()

    def _let_grow(self, file: RamFile, size: int) -> bool:
        if size > file.room and self.reserved - file.room + size > self.limit:
            return False
        file.room = max(file.room, size)
        self._set_size(file, size)
        return True

    def _set_size(self, file: RamFile, size: int) -> None:
        self._accountant.snapshot_bytes += size - file.size
        file.size = size

    def accept(self, snapshot: Snapshot) -> bool:
        """Whether the server wrote all that it says it did, and that fits."""
        file = self._files[snapshot.path.name]
        file.stamp = stamp = stamps([file.path])[0]
        if file.is_cut or stamp[:1] != (snapshot.size,) or not self._let_grow(file, snapshot.size):
            return False
        file.room = snapshot.size
        return snapshot.size > 0

    async def is_intact(self, snapshot: Snapshot) -> bool:
        """RAM doesn't rot, so only another program could have changed it."""
        file = self._files.get(snapshot.path.name)
        return file is not None and file.stamp == stamps([file.path])[0]

    @contextlib.contextmanager
    def reading(self, snapshot: Snapshot) -> Iterator[Path]:
        """The file stays meanwhile, even if it is dropped."""
        with self._using(file := self._files[snapshot.path.name]):
            yield file.path

    @contextlib.asynccontextmanager
    async def staged(self, snapshot: Snapshot, *, for_others: bool) -> AsyncIterator[Path]:
        with self.reading(snapshot) as path:
            async with _linked(path, snapshot.path.parent) as link:
                yield link

    async def move(self, snapshot: Snapshot, folder: Path) -> bool:
        """Put it where the server of that folder can see it. Returns whether it could."""
        with contextlib.suppress(OSError):
            part = await self.part_for(folder)
            if await self.is_intact(snapshot):
                file = self._files[snapshot.path.name]
                file.path = file.path.rename(part / file.path.name)
                file.stamp = stamps([file.path])[0]
                return True
        return False

    def drop(self, snapshot: Snapshot) -> None:
        if (file := self._files.get(snapshot.path.name)) and not file.is_dropped:
            with self._using(file):
                file.is_dropped = True

    @contextlib.contextmanager
    def _using(self, file: RamFile) -> Iterator[None]:
        file.users += 1
        try:
            yield
        finally:
            file.users -= 1
            if file.is_dropped and not file.users:
                self._start("deleting a snapshot", self._delete, file)

    async def _delete(self, file: RamFile) -> None:
        try:
            await run_sync(files.delete, [file.path])  # freeing a gigabyte takes a while
        finally:
            self._files.pop(file.path.name, None)
            self._set_size(file, 0)
            self._freed.set()
            self._freed = anyio.Event()


@contextlib.asynccontextmanager
async def _linked(target: Path, folder: Path) -> AsyncIterator[Path]:
    link = new_snapshot_path(folder).with_suffix(files.LINK_SUFFIX)
    try:
        await run_sync(link.symlink_to, target)
        yield link
    finally:
        with anyio.CancelScope(shield=True), contextlib.suppress(OSError):
            await run_sync(link.unlink)
