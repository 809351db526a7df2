"""Keeping both tiers within their sizes: what moves from RAM to the disk, and what is deleted."""

import heapq
import itertools
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import anyio
from anyio.to_thread import run_sync

from swapper.cache.records import Snapshot
from swapper.cache.snapshots import files, folders
from swapper.memory.accountant import Accountant

if TYPE_CHECKING:
    from swapper.cache.snapshots.store import Store

AWAITED_FOR = 600  # seconds for which a waiting request's snapshot is the last to leave RAM
NO_ROOM = "its snapshot had to leave RAM, and the disk had no room"


class Room:
    def __init__(self, store: "Store", accountant: Accountant) -> None:
        self._store, self._index, self._ram = store, store.index, store.ram
        self._accountant = accountant
        self.moving = anyio.Lock()
        self._awaited = WeakKeyDictionary[Snapshot, float]()

    # The disk

    async def make_on_disk(self, size: int) -> bool:
        """Delete what must go for `size` more bytes, unless even deleting all would not do."""
        spare = await run_sync(folders.spare_space, self._store.root)
        limit = min(self._store.settings.max_size, self._index.disk_bytes + spare)
        if size > limit or limit <= 0:
            return False
        self._shrink_disk_to(limit - size)
        return True

    async def trim(self) -> None:
        store = self._store
        for snapshot in list(
            itertools.takewhile(store.offer().has_expired, self._index.oldest_first())
        ):
            store.evict(snapshot, "its snapshot was deleted, as it was older than snapshots.ttl")
        if self._index.disk_bytes and not await self.make_on_disk(0):
            self._shrink_disk_to(0)

    def _shrink_disk_to(self, limit: int) -> None:
        if self._index.disk_bytes <= limit:
            return
        why_not, excess = self._store.usability.why_not, self._index.disk_bytes - limit
        doomed: dict[Snapshot, None] = {}
        unusable = (group.by_use for group in self._index.groups if why_not(group.first))
        in_order = itertools.chain(
            heapq.merge(*unusable, key=lambda snapshot: snapshot.used_at),
            self._index.superseded,
            self._index.oldest_first(),
        )
        for snapshot in in_order:
            if excess <= 0:
                break
            if not snapshot.is_in_ram and snapshot not in doomed:
                excess, doomed[snapshot] = excess - snapshot.size, None
        for snapshot in doomed:
            self._store.evict(snapshot, "its snapshot was deleted to make room for newer ones")

    def _worth(self, snapshot: Snapshot) -> tuple[bool, bool]:
        return not self._store.usability.why_not(snapshot), not snapshot.superseded

    # RAM

    async def measure_ram(self) -> None:
        with self._store.events.containing_faults("measuring memory"):  # the last figure then holds
            await self._measure_ram()

    async def _measure_ram(self) -> None:
        store, ram = self._store, self._ram
        wanted = store.settings.memory if store.is_on else 0
        if wanted == 0:
            ram.limit, ram.problem = 0, ""
            return
        size = None if wanted == "auto" else wanted
        in_folder, problem = await run_sync(ram.folder.room, size, ram.size)
        spare = max(0, await self._accountant.ram_for_snapshots())
        ram.limit = min(in_folder, spare, spare // 2 if size is None else size)
        if problem and not ram.problem:
            outcome = "Fewer snapshots fit in RAM" if in_folder else "Snapshots go to the disk"
            store.events.warn(f"{outcome}, as {problem}.")
        ram.problem = problem

    def expect(self, snapshot: Snapshot) -> None:
        """A request is about to need it, and will then supersede it."""
        self._awaited[snapshot] = self._store.clock.now() + AWAITED_FOR

    def note_restored(self, snapshot: Snapshot) -> None:
        self._awaited.pop(snapshot, None)

    async def make_in_ram(self, planned: Snapshot, *, can_rewind: bool, pushes_out: bool) -> bool:
        """If there is room, it must be taken before the next `await`."""
        await self.measure_ram()
        ram, now = self._ram, self._store.clock.now()
        if (most := ram.limit - planned.size) < 0 or not ram.limit:
            return False
        if ram.kept > most:  # the slot holds all that these do
            for older in self._index.superseded_by(planned):
                if older.is_in_ram and (can_rewind or older.superseded):
                    self._store.discard(older)
            movable = [s for s in self._in_ram() if self._awaited.get(s, 0) < now]
            movable = [s for s in movable if pushes_out or s.superseded]
            if ram.kept - sum(snapshot.size for snapshot in movable) > most:
                return False
            await self._push_out(movable, most)
        if ram.reserved > most:
            await ram.settle()
        return ram.reserved + planned.size <= ram.limit

    async def give_way(self) -> None:
        """Shrink to what the models and other programs leave now, and wait until it has."""
        if self._ram.reserved:
            await self.measure_ram()
        if self._ram.reserved > self._ram.limit:
            await self._push_out(self._in_ram(), self._ram.limit)
            await self._ram.settle()

    async def write_out_idle(self) -> None:
        store = self._store
        idle_since = self._store.clock.wall() - store.settings.flush_after
        for snapshot in [s for s in self._index.in_ram if s.used_at < idle_since]:
            if not store.problem_with(snapshot.path.parent):  # else it is better off where it is
                await self.write_out(snapshot, must_leave=False)

    async def empty_ram(self) -> None:
        """The best go first, as it may be cut short. None is written only to be deleted."""
        room = self._store.settings.max_size
        for snapshot in reversed(self._in_ram()):
            if snapshot.size > room:
                self._store.evict(snapshot, NO_ROOM)
            else:
                room -= 0 if snapshot.superseded else snapshot.size
                await self.write_out(snapshot, must_leave=True)
        await self._ram.settle()

    def _in_ram(self) -> list[Snapshot]:
        """In the order in which they leave."""
        return sorted(
            self._index.in_ram, key=lambda s: (s in self._awaited, self._worth(s), s.used_at)
        )

    async def _push_out(self, snapshots: list[Snapshot], limit: int) -> None:
        for snapshot in snapshots:
            if self._ram.kept > limit:
                await self.write_out(snapshot, must_leave=True)

    async def write_out(self, snapshot: Snapshot, *, must_leave: bool) -> None:
        store = self._store
        async with self.moving:
            if snapshot not in self._index.in_ram:
                return
            if snapshot.superseded or not store.is_on:
                store.discard(snapshot)
                return
            try:
                if await store.claim_folder(snapshot.path.parent) != snapshot.path.parent:
                    store.evict(snapshot, "another swapper has taken the folder of its snapshot")
                elif await self.make_on_disk(snapshot.size):
                    with anyio.CancelScope(shield=True):
                        await self._copy(snapshot)
                elif must_leave:
                    store.evict(snapshot, NO_ROOM)
            except OSError as error:
                store.disk.delete(snapshot.path, snapshot.record)
                store.note_unstored(snapshot, str(error.strerror))

    async def _copy(self, snapshot: Snapshot) -> None:
        store, in_ram = self._store, self._index.in_ram
        if snapshot not in in_ram or not await store.verify(snapshot):
            return
        with self._ram.reading(snapshot) as source:
            checksum = await run_sync(files.copy, source, snapshot.path, lambda: snapshot in in_ram)
        if snapshot not in in_ram:
            store.disk.delete(snapshot.path, snapshot.record)
            return
        self._ram.drop(snapshot)
        self._index.note_on_disk(snapshot)
        snapshot.checksum = checksum
        for older in self._index.superseded_by(snapshot):
            if older.superseded and not older.is_in_ram:
                store.discard(older)
        store.commit(snapshot)
