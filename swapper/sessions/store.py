"""The snapshot store: which snapshots exist, which must go, and whose folder is whose.

Each model command has a folder of its own, which is also its --slot-save-path. A running swapper
holds a lock on the folders of its models, so two swappers never touch each other's files.
"""

import itertools
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import anyio
from anyio.abc import TaskGroup
from anyio.to_thread import run_sync

from swapper.backends.storage import cache_home, checksum, stamps
from swapper.config.sections import Snapshots
from swapper.sessions import files
from swapper.sessions.prompts import Prompt, shared_length
from swapper.sessions.records import PrefixIndex, Record, Scope, Snapshot, is_continued, is_useful


class Store:
    def __init__(self, settings: Snapshots, tasks: TaskGroup, warn: Callable[[str], None]) -> None:
        self.settings = settings
        base = Path(settings.dir).expanduser().absolute() if settings.dir else cache_home()
        self.root = base / "snapshots"
        self.size = 0
        self.written = 0
        self._tasks, self._warn = tasks, warn
        self._folders: dict[str, Path] = {}  # by command key
        self._locks: dict[Path, int] = {}
        self._snapshots: dict[Snapshot, None] = {}  # least recently used first
        self._indexes: defaultdict[tuple[Path, str, Scope], PrefixIndex] = defaultdict(PrefixIndex)
        self._hashing: dict[Snapshot, anyio.Event] = {}
        self._checked: dict[Snapshot, object] = {}  # with the file's stamp then
        self._disk = anyio.Lock()  # so that a deletion never overtakes the commit before it
        self._opening = anyio.Lock()

    def __len__(self) -> int:
        return len(self._snapshots)

    def __iter__(self) -> Iterator[Snapshot]:
        return iter(self._snapshots)

    def __reversed__(self) -> Iterator[Snapshot]:
        return reversed(self._snapshots)

    def __contains__(self, snapshot: Snapshot) -> bool:
        return snapshot in self._snapshots

    async def open(self, keys: Iterable[str]) -> None:
        """Take over what earlier runs left for these commands, and count the rest as strays."""
        try:
            for key in keys:
                if await anyio.Path(self.root / key).exists():
                    await self.folder(key)
            self._register(await run_sync(self._scan_strays))
        except OSError as error:
            self._warn(f"Snapshots in {self.root} can't be read: {error.strerror}.")
        await self.trim()

    async def close(self) -> None:
        await self.flush()
        for descriptor in self._locks.values():
            os.close(descriptor)
        self._locks.clear()

    async def flush(self) -> None:
        """Wait for the file work that has been asked for so far."""
        await anyio.lowlevel.checkpoint()
        for hashed in list(self._hashing.values()):
            await hashed.wait()
        async with self._disk:
            pass

    async def folder(self, key: str) -> Path:
        """Raises OSError if it can't be made."""
        async with self._opening:
            if key not in self._folders:
                folder, descriptor, found = await run_sync(self._claim, key)
                for stray in [s for s in self if s.path.parent == folder]:
                    self._unregister(stray)
                self._folders[key], self._locks[folder] = folder, descriptor
                self._register(found)
        folder = self._folders[key]
        if not folder.is_dir():  # someone has cleaned the cache folder
            os.close(self._locks.pop(self._folders.pop(key)))
            return await self.folder(key)
        return folder

    def folder_if_open(self, key: str) -> Path | None:
        return self._folders.get(key)

    def candidates(self, folder: Path, identity: str, scope: Scope, text: bytes) -> list[Snapshot]:
        if (index := self._indexes.get((folder, identity, scope))) is None:
            return []
        found = [*index.near(text), *itertools.islice(index.prefixes_of(text), 6)]
        return [snapshot for snapshot in dict.fromkeys(found) if not self._expired(snapshot)]

    def new_path(self, folder: Path) -> Path:
        return folder / f"{secrets.token_hex(8)}.kv"

    async def make_room(self, size: int) -> bool:
        """Delete what must go for `size` more bytes, unless even deleting all would not do."""
        spare = await run_sync(files.spare_space, self.root)
        limit = min(self.settings.max_size, self.size + spare)
        if size > limit or limit <= 0:
            return False
        self._shrink_to(limit - size)
        return True

    async def trim(self) -> None:
        for snapshot in list(itertools.takewhile(self._expired, self._snapshots)):
            self.discard(snapshot)
        if self._snapshots and not await self.make_room(0):
            self._shrink_to(0)

    async def add(
        self, path: Path, size: int, identity: str, record: Record, *, can_rewind: bool
    ) -> Snapshot | None:
        """Take a file that the server has written. Its checksum and sync follow by themselves."""
        self.written += size
        if not await run_sync(files.accept, path, size) or size > self.settings.max_size:
            self.discard_file(path)
            return None
        snapshot = Snapshot(record, identity, path, size, time.time())
        for older in self.candidates(path.parent, identity, record.scope, record.text):
            if _supersedes(record, older.record):
                # A cache that can't be cut back needs the previous turn's for an edit.
                if can_rewind or older.superseded:
                    self.discard(older)
                older.superseded = True
        self._register([snapshot])
        self._hashing[snapshot] = anyio.Event()
        self._tasks.start_soon(self._commit, snapshot)
        await self.trim()
        return snapshot if snapshot in self else None

    def likeliest(self, folder: Path, owner: str, prompt: Prompt) -> Snapshot | None:
        """A guess, from before the server has said which snapshots it can take."""
        indexes = (
            i for (f, _, scope), i in self._indexes.items() if (f, scope.owner) == (folder, owner)
        )
        shared = {
            s: shared_length(s.record.text, prompt.text)
            for i in indexes
            for s in i.near(prompt.text)
        }
        best = max(shared, key=lambda snapshot: (shared[snapshot], snapshot.used_at), default=None)
        return best if best and is_useful(prompt, shared[best]) else None

    def check_ahead(self, snapshot: Snapshot) -> None:
        """Read and check it now. If the file stays as it is, `verify` has nothing left to do."""

        async def check() -> None:
            if (stamp := await run_sync(files.stamp_if_intact, snapshot)) and snapshot in self:
                self._checked[snapshot] = stamp
            self._hashing.pop(snapshot).set()

        if snapshot not in self._hashing and snapshot not in self._checked:
            self._hashing[snapshot] = anyio.Event()
            self._tasks.start_soon(check)

    async def verify(self, snapshot: Snapshot) -> bool:
        """A damaged file can abort the server or change its answers, so none is ever restored."""
        if hashed := self._hashing.get(snapshot):
            await hashed.wait()
        stamp = self._checked.pop(snapshot, None)
        is_checked = stamp is not None and stamp == stamps([snapshot.path])
        if not is_checked and not await run_sync(files.stamp_if_intact, snapshot):
            self.discard(snapshot)
        return snapshot in self

    def touch(self, snapshot: Snapshot) -> None:
        if snapshot in self:
            snapshot.used_at = time.time()
            self._snapshots[snapshot] = self._snapshots.pop(snapshot)
            self._tasks.start_soon(run_sync, files.touch, snapshot.path)

    def discard(self, snapshot: Snapshot) -> None:
        if snapshot in self:
            self._unregister(snapshot)
            self.discard_file(snapshot.path)

    def discard_file(self, path: Path) -> None:
        delete = files.delete if path.parent in self._locks else files.delete_stray
        self._tasks.start_soon(self._in_order, delete, path)

    async def _in_order(self, work: Callable[[Path], None], path: Path) -> None:
        async with self._disk:
            await run_sync(work, path)

    async def _commit(self, snapshot: Snapshot) -> None:
        try:
            snapshot.checksum = await run_sync(checksum, snapshot.path)
            self._hashing.pop(snapshot).set()
            async with self._disk:
                if snapshot in self:
                    await run_sync(files.commit, snapshot)
        except OSError as error:
            if snapshot in self:
                self._warn(f"A snapshot could not be stored in {self.root}: {error.strerror}.")
            self.discard(snapshot)
            if hashed := self._hashing.pop(snapshot, None):
                hashed.set()

    def _shrink_to(self, limit: int) -> None:
        if self.size <= limit:
            return
        in_use = self._locks.keys()
        for snapshot in sorted(
            self._snapshots, key=lambda s: (not s.superseded, s.path.parent in in_use)
        ):
            self.discard(snapshot)
            if self.size <= limit:
                return

    def _expired(self, snapshot: Snapshot) -> bool:
        return 0 < self.settings.ttl < time.time() - snapshot.used_at

    def _register(self, snapshots: list[Snapshot]) -> None:
        newest = next(reversed(self._snapshots), None)
        for snapshot in snapshots:
            self._snapshots[snapshot] = None
            self._indexes[_index_key(snapshot)].add(snapshot)
            self.size += snapshot.size
        if len(snapshots) > 1 or (newest and snapshots and snapshots[0].used_at < newest.used_at):
            self._snapshots = dict.fromkeys(sorted(self._snapshots, key=lambda s: s.used_at))

    def _unregister(self, snapshot: Snapshot) -> None:
        del self._snapshots[snapshot]
        self._checked.pop(snapshot, None)
        self._indexes[key := _index_key(snapshot)].remove(snapshot)
        if not any(self._indexes[key]):
            del self._indexes[key]
        self.size -= snapshot.size

    def _claim(self, key: str) -> tuple[Path, int, list[Snapshot]]:
        for number in itertools.count():
            folder = self.root / (f"{key}.{number}" if number else key)
            if (descriptor := files.lock(folder)) is not None:
                return folder, descriptor, files.scan(folder)
        raise AssertionError("unreachable")

    def _scan_strays(self) -> list[Snapshot]:
        strays = []
        for folder in self.root.glob("*/"):
            if folder.is_dir() and folder not in self._locks:
                with files.locked(folder) as unused:
                    strays += files.scan(folder) if unused else []
        return strays


def _index_key(snapshot: Snapshot) -> tuple[Path, str, Scope]:
    return snapshot.path.parent, snapshot.identity, snapshot.record.scope


def _supersedes(newer: Record, older: Record) -> bool:
    if newer.rewound != older.rewound or older.session not in (None, newer.session):
        return False
    shared = shared_length(older.text, newer.text)
    later_turn = newer.prompt_end > older.prompt_end and is_continued(older, newer.text, shared)
    return later_turn or shared == len(older.text)
