"""The RAM tier: snapshots' files in a tmpfs, and the count of every byte that they take there.

A server reads and writes only in the folder that it was started with, which is on the disk. So for
each save and restore, a link there leads to the file in RAM.
"""

import contextlib
import os
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

import anyio
from anyio.to_thread import run_sync

from swapper.cache.records import Snapshot
from swapper.cache.snapshots import files, folders
from swapper.cache.snapshots.claims import Claims
from swapper.cache.snapshots.ram_folder import RamFolder
from swapper.memory.accountant import Accountant
from swapper.system.clock import Clock
from swapper.system.file_system import create_private
from swapper.system.storage import new_snapshot_path, stamps
from swapper.telemetry.jobs import Jobs

WATCH_INTERVAL = 0.004  # of a file that is being written
AWAITED_FOR = 600  # seconds for which a waiting request's snapshot is the last to leave RAM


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
    is_durable = False

    def __init__(
        self, base: Path, claims: Claims, jobs: Jobs, accountant: Accountant, clock: Clock
    ) -> None:
        self._claims = claims
        self._jobs = jobs
        self._accountant = accountant
        self._clock = clock
        self.folder = RamFolder(base)
        self.limit = 0
        self.problem = ""
        self._awaited = WeakKeyDictionary[Snapshot, float]()  # until when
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
        """The folder in RAM that goes with a folder on the disk. Raises OSError."""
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
        folder = snapshot.path.parent
        name = snapshot.path.name
        file = RamFile(self.folder.path / folder.name / name, snapshot.size)
        self._files[name] = file
        with self._using(file):
            await self.part_for(folder)
            create_private(file.path).close()
            file.path.chmod(0o666 if for_others else 0o600)
            async with _linked(file.path, folder) as link:
                done = anyio.Event()
                self._jobs.start("watching a snapshot grow", self._watch, file, done)
                try:
                    yield link, file
                finally:
                    done.set()

    async def _watch(self, file: RamFile, done: anyio.Event) -> None:
        """Cut a file that outgrows the tier, as nothing can stop a server that writes it."""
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

    async def accept(self, snapshot: Snapshot) -> bool:
        """Whether the server wrote all that it says it did, and that fits."""
        file = self._files[snapshot.path.name]
        stamp = stamps([file.path])[0]
        file.stamp = stamp
        if file.is_cut or stamp[:1] != (snapshot.size,) or not self._let_grow(file, snapshot.size):
            return False
        file.room = snapshot.size
        return snapshot.size > 0

    def expect(self, snapshot: Snapshot) -> None:
        """Keep the snapshot in RAM for a request that is about to need and supersede it."""
        self._awaited[snapshot] = self._clock.now() + AWAITED_FOR

    def was_expected(self, snapshot: Snapshot) -> bool:
        """Whether the snapshot has been expected since its last restore, however long ago."""
        return snapshot in self._awaited

    def is_awaited(self, snapshot: Snapshot) -> bool:
        return snapshot in self._awaited and self._clock.now() <= self._awaited[snapshot]

    def note_use(self, snapshot: Snapshot) -> None:
        """Nothing in RAM outlasts the index, which has the time."""

    def note_change(self, snapshot: Snapshot) -> None:
        """Nothing in RAM outlasts the index, which has the record."""

    async def is_intact(self, snapshot: Snapshot) -> bool:
        """RAM doesn't rot, so only another program could have changed the file."""
        file = self._files.get(snapshot.path.name)
        return file is not None and file.stamp == stamps([file.path])[0]

    @contextlib.contextmanager
    def reading(self, snapshot: Snapshot) -> Iterator[Path]:
        """The file stays meanwhile, even if it is dropped."""
        file = self._files[snapshot.path.name]
        with self._using(file):
            yield file.path

    @contextlib.asynccontextmanager
    async def staged(self, snapshot: Snapshot, *, for_others: bool) -> AsyncIterator[Path]:
        folder = snapshot.path.parent
        file = self._files[snapshot.path.name]
        try:
            with self._using(file):
                with contextlib.suppress(OSError):  # then making the link says what is wrong
                    await self._claims.take(folders.key_of(folder))
                async with _linked(file.path, folder) as link:
                    yield link
        finally:
            self._awaited.pop(snapshot, None)

    async def move(self, old: Snapshot, new: Snapshot) -> bool:
        """Put the file where the server of the new folder can see it."""
        with contextlib.suppress(OSError):
            part = await self.part_for(new.path.parent)
            if await self.is_intact(old):
                file = self._files[old.path.name]
                file.path = file.path.rename(part / file.path.name)
                file.stamp = stamps([file.path])[0]
                return True
        return False

    def drop(self, snapshot: Snapshot) -> None:
        file = self._files.get(snapshot.path.name)
        if file and not file.is_dropped:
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
                self._jobs.start("deleting a snapshot", self._delete, file)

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
