"""The disk tier: checksums, syncs and deletions, all behind the requests that cause them."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import anyio
from anyio.to_thread import run_sync

from swapper.cache.records import Left, Record, Snapshot
from swapper.cache.snapshots import files, neighbours
from swapper.cache.snapshots.claims import Claims, Files
from swapper.cache.snapshots.index import Index
from swapper.cache.snapshots.tenancy import Tenancy
from swapper.system.file_system import OPEN_FILES_STAY, is_in_use, patiently
from swapper.system.page_cache import size_of
from swapper.system.storage import stamps
from swapper.telemetry.jobs import Jobs


class DiskTier:
    is_durable = True

    def __init__(self, claims: Claims, index: Index, jobs: Jobs) -> None:
        self._claims = claims
        self._index = index
        self._jobs = jobs
        self.limit = 0  # bytes; snapshots.maxSize
        self.written = 0  # bytes, since swapper's start
        self.busy = anyio.Lock()  # so that a deletion never overtakes the commit before it
        self._held_open: dict[Files, int] = {}  # the bytes of those that others keep from going
        self._hashing: dict[Snapshot, anyio.Event] = {}
        self._checked = WeakKeyDictionary[Snapshot, object]()  # with the file's stamp then

    async def bytes_held_open(self) -> int:
        """Of the files that have been dropped, and can't be deleted until they are closed.

        Only the attempt tells, so where a file can be held, this waits for the deletions under way.
        """
        if OPEN_FILES_STAY:
            await self.retry_deletions()
        return sum(self._held_open.values())

    async def flush(self) -> None:
        """Wait for the file work that has been asked for so far."""
        await anyio.lowlevel.checkpoint()
        for hashed in list(self._hashing.values()):
            await hashed.wait()
        async with self.busy:
            pass

    async def accept(self, snapshot: Snapshot) -> bool:
        is_whole = await run_sync(files.accept, snapshot.path, snapshot.size)
        if is_whole and snapshot.size <= self.limit:
            return True
        self.written += snapshot.size  # the others are counted by their commits
        return False

    def begin_commit(self, snapshot: Snapshot) -> None:
        """From now on, whoever needs the file's checksum waits for `finish_commit`."""
        self.written += snapshot.size
        self._hashing[snapshot] = anyio.Event()

    async def finish_commit(self, snapshot: Snapshot) -> None:
        """Take the file's checksum, sync it and write its description. Raises OSError."""
        try:
            snapshot.checksum = snapshot.checksum or await run_sync(files.checksum_of, snapshot)
        finally:
            self._hashing.pop(snapshot).set()
        async with self.busy:
            if snapshot in self._index:
                await run_sync(files.commit, snapshot)

    def expect(self, snapshot: Snapshot) -> None:
        """Read and check the file now. If it stays as it is, `is_intact` needn't do so."""

        async def check() -> None:
            try:
                with contextlib.suppress(OSError):  # then its restore will look again
                    self._checked[snapshot] = await run_sync(files.stamp_if_intact, snapshot)
            finally:
                self._hashing.pop(snapshot).set()

        if snapshot not in self._hashing and snapshot not in self._checked:
            self._hashing[snapshot] = anyio.Event()
            self._jobs.start("checking a snapshot", check)

    async def is_intact(self, snapshot: Snapshot) -> bool:
        if hashed := self._hashing.get(snapshot):
            await hashed.wait()
        stamp = self._checked.pop(snapshot, None)
        is_checked = stamp is not None and stamp == stamps([snapshot.path])
        return is_checked or bool(await run_sync(files.stamp_if_intact, snapshot))

    @contextlib.asynccontextmanager
    async def staged(self, snapshot: Snapshot, *, for_others: bool) -> AsyncIterator[Path]:
        if for_others:
            await run_sync(files.let_others_read, snapshot.path)
        yield snapshot.path

    @contextlib.contextmanager
    def reading(self, snapshot: Snapshot) -> Iterator[Path]:
        yield snapshot.path

    def note_use(self, snapshot: Snapshot) -> None:
        self._jobs.start("dating a snapshot", run_sync, files.date, snapshot)

    def note_change(self, snapshot: Snapshot) -> None:
        async def describe() -> None:
            async with self.busy:
                if snapshot in self._index and snapshot.checksum:  # else its commit is to come
                    with contextlib.suppress(OSError):  # the old description is still of use
                        await run_sync(files.describe, snapshot)

        self._jobs.start("describing a snapshot", describe)

    async def move(self, old: Snapshot, new: Snapshot) -> bool:
        if new.path.parent not in self._claims or old.checksum is None:
            return False
        return await run_sync(self._claims.move, old.path, new)

    def drop(self, snapshot: Snapshot) -> None:
        self._checked.pop(snapshot, None)
        self.delete(snapshot.path, snapshot.record)

    def delete(self, path: Path, record: Record | None = None) -> None:
        paths = files.parts_of(path)
        self._claims.undeleted[paths] = record and record.without_text()
        self._jobs.start("deleting a snapshot", self._delete_quietly, paths)

    async def retry_deletions(self) -> None:
        for paths in list(self._claims.undeleted):
            await self._delete_quietly(paths)

    async def forget(
        self, is_meant: Callable[[Record], bool], tenancy: Tenancy
    ) -> tuple[list[Snapshot], list[Left]]:
        """Delete snapshots wherever this config has kept any. Raises OSError.

        Returns those that were deleted, and what other swappers have of their like.
        """
        claims = self._claims
        index = self._index
        await self.flush()
        async with claims.claiming, self.busy:
            found = await run_sync(neighbours.survey, tenancy, is_meant)
            strays = await run_sync(claims.scan_strays, found.own_folders)
            strays += found.own_in_shared
            by_path = {s.path: s for s in (*strays, *index.in_tier("disk"))}
            meant = [snapshot for snapshot in by_path.values() if is_meant(snapshot.record)]
            earlier = [p for p, r in claims.undeleted.copy().items() if not r or is_meant(r)]
            doomed = {files.parts_of(snapshot.path): snapshot for snapshot in meant}
            failures = []
            for paths in (*doomed, *earlier):
                try:
                    await run_sync(patiently, partial(claims.delete, paths))
                except OSError as error:
                    failures.append(error)
                    continue
                claims.undeleted.pop(paths, None)
                if (snapshot := doomed.get(paths)) and snapshot in index:
                    self._checked.pop(snapshot, None)
                    index.remove(snapshot)
        if failures:
            raise failures[0]
        return meant, found.left

    async def _delete_quietly(self, paths: Files) -> None:
        async with self.busy:
            try:
                await run_sync(self._claims.delete, paths)
            except BlockingIOError:  # they are the other swapper's to look after
                pass
            except OSError as error:
                if is_in_use(error):
                    self._held_open[paths] = await run_sync(size_of, paths[:1])
                return
            self._claims.undeleted.pop(paths, None)
            self._held_open.pop(paths, None)
