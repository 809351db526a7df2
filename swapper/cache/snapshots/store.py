"""The snapshot store: which snapshots exist, and which must go."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from swapper.cache.prompts import Prompt, shared_length
from swapper.cache.records import PrefixIndex, Record, Scope, Snapshot, is_continued, is_useful
from swapper.cache.snapshots import files, folders
from swapper.cache.snapshots.claims import Claims, Files
from swapper.cache.snapshots.losses import Losses
from swapper.cache.snapshots.usability import Usability
from swapper.config.sections import Snapshots
from swapper.config.types import Model
from swapper.engines.launch import command_key
from swapper.engines.origin import Origin
from swapper.system.hashing import checksum
from swapper.system.storage import cache_home, stamps
from swapper.telemetry.jobs import Jobs


class Store:
    def __init__(self, setting: Snapshots | bool, jobs: Jobs) -> None:
        self.configure(setting)
        base = Path(self.settings.dir).expanduser().absolute() if self.settings.dir else None
        self.root = (base or cache_home()) / "snapshots"
        self.size = self.written = 0
        self.withheld: list[Callable[[Record], bool]] = []  # being forgotten, so never restored
        self.usability, self.losses = Usability(), Losses()
        self._start, self._warn = jobs.start, jobs.events.warn
        self._earlier_roots: list[Path] = []
        self._claims = Claims(self.root, self._replace_folder, jobs.events)
        self._snapshots: dict[Snapshot, None] = {}  # least recently used first
        self._indexes: defaultdict[tuple[Path, str, Scope], PrefixIndex] = defaultdict(PrefixIndex)
        self._hashing: dict[Snapshot, anyio.Event] = {}
        self._checked: dict[Snapshot, object] = {}  # with the file's stamp then
        self._disk = anyio.Lock()  # so that a deletion never overtakes the commit before it

    def configure(self, setting: Snapshots | bool) -> None:
        """Turned off, it only knows what is on the disk, so that that can be forgotten."""
        self.is_on = bool(setting)
        self.settings = setting if isinstance(setting, Snapshots) else Snapshots()

    def __len__(self) -> int:
        return len(self._snapshots)

    def __iter__(self) -> Iterator[Snapshot]:
        """The most recently used first."""
        return reversed(self._snapshots)

    def __contains__(self, snapshot: Snapshot) -> bool:
        return snapshot in self._snapshots

    async def open(self, models: Iterable[Model], config_name: str) -> None:
        """Take over what earlier runs left for these commands, and count the rest as strays."""
        in_use = self.root if self.is_on else None
        self._earlier_roots = await run_sync(folders.roots_used_by, config_name, in_use)
        try:
            for model in models if self.is_on else ():
                if await anyio.Path(self.folder_of(model)).exists():
                    await self.claim(model)
            self._register(await run_sync(self._claims.scan_strays, [self.root]))
        except OSError as error:
            self._warn(f"Snapshots in {self.root} can't be read: {error.strerror}.")

    async def close(self) -> None:
        await self.flush()
        self._claims.release()

    async def flush(self) -> None:
        """Wait for the file work that has been asked for so far."""
        await anyio.lowlevel.checkpoint()
        for hashed in list(self._hashing.values()):
            await hashed.wait()
        async with self._disk:
            pass

    async def claim(self, model: Model) -> Path:
        """Its folder. Raises OSError if that can't be made."""
        return await self._claims.take(command_key(model))

    def folder_of(self, model: Model) -> Path:
        """It may not exist yet."""
        return self._claims.get(command_key(model))

    def model_of(self, models: Iterable[Model]) -> Callable[[Snapshot], str | None]:
        """Tells which of these a snapshot was made for."""
        names = {self.folder_of(model): model.id for model in models}
        return lambda snapshot: names.get(snapshot.path.parent)

    def has_usable(self, model: Model) -> bool:
        own = (s for s in self if self.usability.model_of(s) == model.id)
        return any(not self.usability.why_not(snapshot) for snapshot in own)

    def problem(self, model: Model | None = None) -> str:
        """Why it could save nothing at the last look. With no model, anything amiss."""
        return self._claims.problem(self.folder_of(model) if model else None) if self.is_on else ""

    async def look(self) -> None:
        if self.is_on:
            await self._claims.look(self.size)

    async def maintain(self) -> None:
        """Take back folders that have returned, and delete what is due."""
        if self.is_on:
            await self.look()
            await self._claims.take_back()
            for paths in list(self._claims.undeleted):
                await self._delete_quietly(paths)
            await self.trim()

    def candidates(self, folder: Path, identity: str, scope: Scope, text: bytes) -> list[Snapshot]:
        if (index := self._indexes.get((folder, identity, scope))) is None:
            return []
        found = [*index.near(text), *itertools.islice(index.prefixes_of(text), 6)]
        fresh = (snapshot for snapshot in dict.fromkeys(found) if not self._expired(snapshot))
        return [snapshot for snapshot in fresh if not self.is_withheld(snapshot)]

    def is_withheld(self, snapshot: Snapshot) -> bool:
        return any(covers(snapshot.record) for covers in self.withheld)

    def near_in_any(self, text: bytes) -> Iterator[Snapshot]:
        """Whoever made them, and for whom. Only to explain a miss with."""
        return (snapshot for index in self._indexes.values() for snapshot in index.near(text))

    async def adopt(
        self, snapshots: list[Snapshot], folder: Path, identity: str, origin: Origin
    ) -> None:
        """Put these in `folder`, described as made by this server."""
        if not snapshots:
            return
        await self.flush()
        with anyio.CancelScope(shield=True):
            async with self._claims.claiming, self._disk:
                for old in filter(self.__contains__, snapshots):
                    new = replace(
                        old, path=folder / old.path.name, identity=identity, origin=origin
                    )
                    can_move = folder in self._claims and old.checksum is not None
                    has_moved = can_move and await run_sync(self._claims.move, old.path, new)
                    if old not in self:  # it was discarded meanwhile
                        self.discard_file(new.path, new.record)
                    elif has_moved or old.path == new.path:  # a read-only disk still restores
                        self._unregister(old)
                        self._register([new])

    async def make_room(self, size: int) -> bool:
        """Delete what must go for `size` more bytes, unless even deleting all would not do."""
        spare = await run_sync(folders.spare_space, self.root)
        limit = min(self.settings.max_size, self.size + spare)
        if size > limit or limit <= 0:
            return False
        self._shrink_to(limit - size)
        return True

    async def trim(self) -> None:
        for snapshot in list(itertools.takewhile(self._expired, self._snapshots)):
            self._evict(snapshot, "its snapshot was deleted, as it was older than snapshots.ttl")
        if self._snapshots and not await self.make_room(0):
            self._shrink_to(0)

    async def add(self, snapshot: Snapshot, *, can_rewind: bool) -> Snapshot | None:
        """Take a file that the server has written. Its checksum and sync follow by themselves."""
        path, size, record = snapshot.path, snapshot.size, snapshot.record
        self.written += size
        if not await run_sync(files.accept, path, size) or size > self.settings.max_size:
            self.discard_file(path)
            return None
        for older in self.candidates(path.parent, snapshot.identity, record.scope, record.text):
            if _supersedes(record, older.record):
                # A cache that can't be cut back needs the previous turn's for an edit.
                if can_rewind or older.superseded:
                    self.discard(older)
                older.superseded = True
        self._register([snapshot])
        self._hashing[snapshot] = anyio.Event()
        self._start("storing a snapshot", self._commit, snapshot)
        self._claims.loss = ""
        await self.trim()
        return snapshot if snapshot in self else None

    def check_ahead(self, model: Model, owner: str, prompt: Prompt) -> None:
        """Read and check the likeliest snapshot. If it stays as it is, `verify` needn't do so."""
        mine = self.folder_of(model), owner
        indexes = (i for (f, _, scope), i in self._indexes.items() if (f, scope.owner) == mine)
        near = (snapshot for index in indexes for snapshot in index.near(prompt.text))
        shared = {snapshot: shared_length(snapshot.record.text, prompt.text) for snapshot in near}
        useful = (snapshot for snapshot in shared if is_useful(prompt, shared[snapshot]))
        if (snapshot := max(useful, key=lambda s: (shared[s], s.used_at), default=None)) is None:
            return

        async def check() -> None:
            try:
                if (stamp := await run_sync(files.stamp_if_intact, snapshot)) and snapshot in self:
                    self._checked[snapshot] = stamp
            finally:
                self._hashing.pop(snapshot).set()

        if snapshot not in self._hashing and snapshot not in self._checked:
            self._hashing[snapshot] = anyio.Event()
            self._start("checking a snapshot", check)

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
            self._start("dating a snapshot", run_sync, files.touch, snapshot.path)

    def discard(self, snapshot: Snapshot) -> None:
        if snapshot in self:
            self._unregister(snapshot)
            self.discard_file(snapshot.path, snapshot.record)

    def discard_file(self, path: Path, record: Record | None = None) -> None:
        self._claims.undeleted[paths := files.parts_of(path)] = record
        self._start("deleting a snapshot", self._delete_quietly, paths)

    async def forget(self, is_meant: Callable[[Record], bool]) -> list[Snapshot]:
        """Delete these wherever this config has kept any. Raises OSError if one may be left."""
        await self.flush()
        async with self._claims.claiming, self._disk:
            strays = await run_sync(self._claims.scan_strays, {self.root, *self._earlier_roots})
            by_path = {snapshot.path: snapshot for snapshot in (*strays, *self)}
            meant = [snapshot for snapshot in by_path.values() if is_meant(snapshot.record)]
            earlier = [p for p, r in self._claims.undeleted.copy().items() if not r or is_meant(r)]
            doomed, failures = {files.parts_of(snapshot.path): snapshot for snapshot in meant}, []
            for paths in (*doomed, *earlier):
                try:
                    await run_sync(self._claims.delete, paths)
                except OSError as error:
                    failures.append(error)
                    continue
                self._claims.undeleted.pop(paths, None)
                if (snapshot := doomed.get(paths)) and snapshot in self:
                    self._unregister(snapshot)
        if failures:
            raise failures[0]
        return meant

    async def _delete_quietly(self, paths: Files) -> None:
        async with self._disk:
            try:
                await run_sync(self._claims.delete, paths)
            except BlockingIOError:  # they are the other swapper's to look after
                pass
            except OSError:
                return
            self._claims.undeleted.pop(paths, None)

    async def _commit(self, snapshot: Snapshot) -> None:
        is_stored = False
        try:
            snapshot.checksum = await run_sync(checksum, snapshot.path)
            self._hashing.pop(snapshot).set()
            async with self._disk:
                if snapshot in self:
                    await run_sync(files.commit, snapshot)
            is_stored = True
        except OSError as error:
            if snapshot in self:
                self._warn(f"A snapshot could not be stored in {self.root}: {error.strerror}.")
        finally:
            if not is_stored:
                self._evict(snapshot, "its snapshot could not be stored")
            if snapshot.checksum is None:
                self._hashing.pop(snapshot).set()

    def _shrink_to(self, limit: int) -> None:
        if self.size <= limit:
            return
        for snapshot in sorted(self._snapshots, key=self._worth):
            if self.size > limit:
                self._evict(snapshot, "its snapshot was deleted to make room for newer ones")

    def _worth(self, snapshot: Snapshot) -> tuple[bool, bool]:
        return not self.usability.why_not(snapshot), not snapshot.superseded

    def _evict(self, snapshot: Snapshot, cause: str) -> None:
        if snapshot in self and not snapshot.superseded:
            if unusable := self.usability.why_not(snapshot):
                cause = f"its snapshot couldn't be used, as {unusable}, and has been deleted"
            self.losses.note(self.usability.folder_for(snapshot), snapshot.record, cause)
        self.discard(snapshot)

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

    def _replace_folder(self, folder: Path, found: list[Snapshot]) -> None:
        for snapshot in [s for s in self if s.path.parent == folder]:
            self._unregister(snapshot)
        self._register(found)


def _index_key(snapshot: Snapshot) -> tuple[Path, str, Scope]:
    return snapshot.path.parent, snapshot.identity, snapshot.record.scope


def _supersedes(newer: Record, older: Record) -> bool:
    if newer.rewound != older.rewound or older.session not in (None, newer.session):
        return False
    shared = shared_length(older.text, newer.text)
    later_turn = newer.prompt_end > older.prompt_end and is_continued(older, newer.text, shared)
    return later_turn or shared == len(older.text)
