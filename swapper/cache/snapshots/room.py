"""Keeping both tiers within their sizes: what moves from RAM to the disk, and what is deleted."""

import heapq
import itertools

import anyio
from anyio.to_thread import run_sync

from swapper.cache.records import Snapshot
from swapper.cache.snapshots import files, folders
from swapper.cache.snapshots.holdings import Holdings
from swapper.memory.accountant import Accountant

NO_ROOM = "its snapshot had to leave RAM, and the disk had no room"


class Room:
    def __init__(self, holdings: Holdings, accountant: Accountant) -> None:
        self._holdings = holdings
        self._index = holdings.index
        self._ram = holdings.ram
        self._in_ram = holdings.index.in_tier("ram")
        self._on_disk = holdings.index.in_tier("disk")
        self._accountant = accountant
        self.moving = anyio.Lock()  # held while a snapshot goes from RAM to the disk

    async def admit(self, snapshot: Snapshot, *, can_rewind: bool) -> bool:
        """Take a file that has just been written. Returns whether it is kept."""
        if not await self._holdings.add(snapshot, can_rewind=can_rewind):
            return False
        if snapshot in self._on_disk:  # its size was only guessed when room was made for it
            self._holdings.commit(snapshot)
            await self.trim()
        return snapshot in self._index

    # The disk

    async def make_on_disk(self, size: int) -> bool:
        """Delete what must go for `size` more bytes, unless even deleting all would not do."""
        disk = self._holdings.disk
        held_open = await disk.bytes_held_open()
        spare = await run_sync(folders.spare_space, self._holdings.root)
        limit = min(disk.limit - held_open, self._index.bytes_in("disk") + spare)
        if size > limit or limit <= 0:
            return False
        self._shrink_disk_to(limit - size)
        if await disk.bytes_held_open() > held_open:  # some of that room has not come free
            return await self.make_on_disk(size)
        return True

    async def trim(self) -> None:
        """Delete the snapshots that have expired, and those for which the disk has no room."""
        holdings = self._holdings
        expired = itertools.takewhile(holdings.offer().has_expired, self._index.oldest_first())
        for snapshot in list(expired):
            holdings.evict(snapshot, "its snapshot was deleted, as it was older than snapshots.ttl")
        if self._index.bytes_in("disk") and not await self.make_on_disk(0):
            self._shrink_disk_to(0)

    def _shrink_disk_to(self, limit: int) -> None:
        excess = self._index.bytes_in("disk") - limit
        if excess <= 0:
            return
        usability = self._holdings.usability
        unusable = (group.by_use for group in self._index.groups if usability.why_not(group.first))
        in_order = itertools.chain(
            heapq.merge(*unusable, key=lambda snapshot: snapshot.used_at),
            self._index.superseded,
            self._index.one_offs(limit),
            self._index.oldest_first(),
        )
        doomed: dict[Snapshot, None] = {}
        for snapshot in in_order:
            if excess <= 0:
                break
            if snapshot in self._on_disk and snapshot not in doomed:
                doomed[snapshot] = None
                excess -= snapshot.size
        for snapshot in doomed:
            self._holdings.evict(snapshot, "its snapshot was deleted to make room for newer ones")

    # RAM

    async def measure_ram(self) -> None:
        """Set the RAM tier's limit by what is free now. After a fault, the last figure holds."""
        with self._holdings.events.containing_faults("measuring memory"):
            await self._measure_ram()

    async def _measure_ram(self) -> None:
        holdings = self._holdings
        ram = self._ram
        wanted = holdings.settings.memory if holdings.is_on else 0
        if wanted == 0:
            ram.limit = 0
            ram.problem = ""
            return
        size = None if wanted == "auto" else wanted
        in_folder, problem = await run_sync(ram.folder.room, size, ram.size)
        spare = max(0, await self._accountant.ram_for_snapshots())
        ram.limit = min(in_folder, spare, spare // 2 if size is None else size)
        if problem and not ram.problem:
            outcome = "Fewer snapshots fit in RAM" if in_folder else "Snapshots go to the disk"
            holdings.events.warn(f"{outcome}, as {problem}.")
        ram.problem = problem

    async def make_in_ram(self, planned: Snapshot, *, can_rewind: bool, pushes_out: bool) -> bool:
        """Make room in RAM for a snapshot. The caller must take it before its next `await`."""
        await self.measure_ram()
        ram = self._ram
        most = ram.limit - planned.size
        if most < 0 or not ram.limit:
            return False
        if ram.kept > most:
            for older in self._index.superseded_by(planned):  # the slot holds all that these do
                if older in self._in_ram and (can_rewind or older.superseded):
                    self._holdings.discard(older)
            movable = [s for s in self._leaving_order() if not ram.is_awaited(s)]
            movable = [s for s in movable if pushes_out or _is_never_written(s)]
            if ram.kept - sum(snapshot.size for snapshot in movable) > most:
                return False
            await self._push_out(movable, most)
        if ram.reserved > most:
            await ram.settle()
        return ram.reserved + planned.size <= ram.limit

    async def give_way(self) -> None:
        """Shrink the RAM tier to what models and other programs leave, and wait until it has."""
        if self._ram.reserved:
            await self.measure_ram()
        if self._ram.reserved > self._ram.limit:
            await self._push_out(self._leaving_order(), self._ram.limit)
            await self._ram.settle()

    async def write_out_idle(self) -> None:
        holdings = self._holdings
        idle_since = holdings.clock.wall() - holdings.settings.flush_after
        for snapshot in [s for s in self._in_ram if s.used_at < idle_since and not s.is_spare]:
            if not holdings.problem(snapshot.path.parent):  # else it is better off where it is
                await self._write_out(snapshot, must_leave=False)

    async def empty_ram(self) -> None:
        """Move all snapshots to the disk, the best first, as this may be cut short.

        None is written only to be deleted.
        """
        room = self._holdings.disk.limit
        for snapshot in reversed(self._leaving_order()):
            if snapshot.size > room:
                self._holdings.evict(snapshot, NO_ROOM)
                continue
            if not _is_never_written(snapshot):
                room -= snapshot.size
            await self._write_out(snapshot, must_leave=True)
        await self._ram.settle()

    def _leaving_order(self) -> list[Snapshot]:
        """The snapshots in RAM, the least valued first."""
        in_order = self._index.one_offs_in("ram", self._ram.limit)
        one_offs = {snapshot: at for at, snapshot in enumerate(in_order)}

        def worth(snapshot: Snapshot) -> tuple[float, ...]:
            was_expected = self._ram.was_expected(snapshot)
            is_usable = not self._holdings.usability.why_not(snapshot)
            is_needed = not _is_never_written(snapshot)
            among_one_offs = one_offs.get(snapshot, len(one_offs))
            return was_expected, is_usable, is_needed, among_one_offs, snapshot.used_at

        return sorted(self._in_ram, key=worth)

    async def _push_out(self, snapshots: list[Snapshot], limit: int) -> None:
        for snapshot in snapshots:
            if self._ram.kept > limit:
                await self._write_out(snapshot, must_leave=True)

    async def _write_out(self, snapshot: Snapshot, *, must_leave: bool) -> None:
        """Once snapshots are turned off, what is in RAM is dropped and never reaches the disk."""
        holdings = self._holdings
        folder = snapshot.path.parent
        async with self.moving:
            if snapshot not in self._in_ram:
                return
            if _is_never_written(snapshot) or not holdings.is_on:
                holdings.discard(snapshot)
                return
            try:
                if await holdings.claims.take(folders.key_of(folder)) != folder:
                    holdings.evict(snapshot, "another swapper has taken the folder of its snapshot")
                elif await self.make_on_disk(snapshot.size):
                    with anyio.CancelScope(shield=True):
                        await self._copy_to_disk(snapshot)
                elif must_leave:
                    holdings.evict(snapshot, NO_ROOM)
            except OSError as error:
                holdings.disk.drop(snapshot)
                holdings.note_unstored(snapshot, str(error.strerror))

    async def _copy_to_disk(self, snapshot: Snapshot) -> None:
        holdings = self._holdings
        if snapshot not in self._in_ram or not await holdings.verify(snapshot):
            return
        with self._ram.reading(snapshot) as source:
            checksum = await run_sync(files.copy, source, snapshot, self._in_ram)
        if snapshot not in self._in_ram:
            holdings.disk.drop(snapshot)
            return
        self._ram.drop(snapshot)
        self._index.note_move(snapshot, "disk")
        snapshot.checksum = checksum
        for older in self._index.superseded_by(snapshot):
            if older.superseded and older in self._on_disk:
                holdings.discard(older)
        holdings.commit(snapshot)


def _is_never_written(snapshot: Snapshot) -> bool:
    """Whether it is dropped when it leaves RAM, as another snapshot holds its conversation."""
    return snapshot.superseded or snapshot.record.ahead is not None
