"""Moving caches between one server's slots and the snapshot store, and timing that."""

from http import HTTPStatus
from pathlib import Path

from msgspec.structs import replace

from swapper.cache.reasons import Reason
from swapper.cache.records import Record, Snapshot, TierName, is_safe
from swapper.cache.slots import messages as m
from swapper.cache.slots.stock import Stock
from swapper.cache.snapshots.holdings import Holdings
from swapper.cache.snapshots.room import Room
from swapper.cache.snapshots.slot_folder import SlotFolder
from swapper.cache.snapshots.takers import Identified
from swapper.cache.stats import CacheStats
from swapper.config.types import Model
from swapper.config.units import format_size
from swapper.engines.capabilities import EngineError, FileSizes, Slots
from swapper.system.file_system import is_in_use
from swapper.system.storage import new_snapshot_path


class _NotKept(Exception):
    """The file was cut short or too large."""


class SnapshotMover:
    def __init__(
        self,
        model: Model,
        *,
        server: Slots,
        file_sizes: FileSizes | None,
        slot_folder: SlotFolder,
        identified: Identified,
        stats: CacheStats,
        holdings: Holdings,
        room: Room,
    ) -> None:
        self._model = model
        self._server = server
        self._file_sizes = file_sizes
        self._folder = slot_folder.real
        self._for_others = slot_folder.is_open
        self._identity = identified.identity
        self._origin = identified.origin
        self._stats = stats
        self._holdings = holdings
        self._room = room
        self._clock = holdings.clock
        self._reaches_ram = True  # until a save shows that it doesn't, as in some containers

    def stock(self) -> Stock:
        """What the store holds for this server now."""
        holdings = self._holdings
        return Stock(
            is_on=holdings.is_on,
            can_write=not holdings.problem(self._folder),
            ram_limit=holdings.ram.limit if self._reaches_ram else 0,
            by_scope=holdings.index.by_scope(self._folder, self._identity),
            offer=holdings.offer(),
        )

    def latest(self, owner: str | None = None) -> Snapshot | None:
        """The snapshot of the conversation that the model had last, with one key or with any."""
        holdings = self._holdings
        own = (s for s in holdings.index.in_folder(self._folder) if s.identity == self._identity)
        meant = (s for s in own if owner in (None, s.record.scope.owner))
        lasting = (s for s in meant if not (s.superseded or s.record.transient))
        safe = (s for s in lasting if is_safe(s.record, s.size, self._file_sizes))
        usable = (s for s in safe if not holdings.usability.why_not(s))
        return next(filter(holdings.offer().includes, usable), None)

    def touch(self, snapshot: Snapshot, spared: Record) -> None:
        """Count a snapshot as used, as it has spared the save of a record with the same text."""
        snapshot.is_spare = False
        self._holdings.touch(snapshot)
        record = snapshot.record
        if record.conversation == spared.conversation and record.last_turn != spared.last_turn:
            snapshot.record = replace(record, last_turn=spared.last_turn)
            self._holdings.tier_of(snapshot).note_change(snapshot)

    def note_skip(self, skip: m.Skip) -> None:
        cause = "its cache was not saved, as that would have taken longer than it spares"
        self._holdings.losses.note(self._folder, skip.record, cause)
        self._announce("skipped", self._plan(skip.record, skip.size, "disk"))

    def _plan(self, record: Record, size: int, tier: TierName) -> Snapshot:
        """A snapshot that is yet to be written, with a guess for its size."""
        return Snapshot(
            record=record,
            identity=self._identity,
            path=new_snapshot_path(self._folder),
            size=size,
            used_at=self._clock.wall(),
            origin=self._origin,
            tier=tier,
        )

    def _announce(self, action: str, snapshot: Snapshot, seconds: float = 0) -> None:
        self._holdings.announce(self._model.id, action, snapshot, seconds)

    # Saving

    async def save(self, work: m.Save) -> m.Finished:
        """Save a slot to RAM, or else to the disk. A save ahead of a swap goes only to RAM."""
        if work.replaces and not self._holdings.tier_of(work.replaces).is_durable:
            self._holdings.discard(work.replaces)
        try:
            cause = await self._claim()
            if not cause:
                result = await self._save_to_ram(work)
                if result:
                    return result
            if work.is_ahead:
                return m.Finished(is_done=False)
            if not cause:
                planned = self._plan(work.record, self._stats.size_of(work.record.tokens), "disk")
                if await self._room.make_on_disk(planned.size):
                    return await self._write(planned, planned.path, work)
                fix = "Raise snapshots.maxSize, or free some of that disk"
                cause = f"there is no room for {format_size(planned.size)} more. {fix}"
        except _NotKept:
            fix = "Check the disk's free space and snapshots.maxSize"
            cause = f"it was cut short or too large. {fix}"
        except EngineError as error:
            if not error.status:
                return m.Finished(is_done=False)
            cause = f"its server could not write it ({error})"
        await self._explain_failure(cause, work.record)
        return m.Finished(is_done=False)

    async def _claim(self) -> str:
        """Make and lock the server's folder. Returns why it can't be had, if so."""
        try:
            if await self._holdings.claim(self._model) != self._folder:
                return f"another swapper has taken {self._folder}. Unload the model"
        except OSError as error:
            return f"{self._folder} can't be used ({error.strerror})"
        return ""

    async def _save_to_ram(self, work: m.Save) -> m.Finished | None:
        """Returns None if the disk must be tried. Raises EngineError if the server is silent."""
        ram = self._holdings.ram
        planned = self._plan(work.record, self._stats.room_for(work.record.tokens), "ram")
        planned.is_spare = work.is_spare
        if work.next_up:
            ram.expect(work.next_up)
        has_room = self._reaches_ram and await self._room.make_in_ram(
            planned, can_rewind=work.can_rewind, pushes_out=not work.is_ahead
        )
        if not has_room:
            return None
        try:
            async with ram.receiving(planned, for_others=self._for_others) as (link, file):
                try:
                    return await self._write(planned, link, work)
                except (_NotKept, EngineError) as error:
                    if isinstance(error, EngineError) and not error.status:
                        raise
                    if not (file.is_cut or file.path.stat().st_size):
                        self._note_ram_out_of_reach()
        except OSError:
            pass
        finally:
            if planned not in self._holdings:
                ram.drop(planned)
        return None

    def _note_ram_out_of_reach(self) -> None:
        if not self._stats.has_missed_ram:
            what = f'Snapshots of "{self._model.id}" go to the disk'
            cause = f"its server can't write in {self._holdings.ram.folder.base}"
            self._holdings.events.warn(f"{what}, as {cause}.")
        self._reaches_ram = False
        self._stats.has_missed_ram = True

    async def _write(self, snapshot: Snapshot, path: Path, work: m.Save) -> m.Finished:
        """Have the server write the planned snapshot. Raises _NotKept and EngineError."""
        stats = self._stats
        began = self._clock.now()
        try:
            tokens, size = await self._server.save(work.slot, path.name)
            seconds = self._clock.now() - began
            record = replace(work.record, tokens=tokens)
            if not tokens or (record.token_digest and record != work.record):
                return m.Finished(count=tokens)  # it is gone, or not what the digest is of
            if size:
                stats.saving.add(size, seconds)
                stats.note_file(tokens, size)
                if not is_safe(record, size, self._file_sizes):
                    return m.Finished(count=tokens, is_partial=True)
            snapshot.record = record
            snapshot.size = size
            snapshot.used_at = self._clock.wall()
            if not await self._room.admit(snapshot, can_rewind=work.can_rewind):
                raise _NotKept
        finally:
            if snapshot not in self._holdings:
                self._holdings.tier_of(snapshot).drop(snapshot)
        if not work.is_ahead:
            stats.saves += 1
        stats.failure = ""
        self._announce("saved", snapshot, seconds)
        return m.Finished(count=tokens, is_stored=True)

    async def _explain_failure(self, cause: str, record: Record) -> None:
        """Note a failed save. A fault of the disk is the truer cause, and passes once mended."""
        holdings = self._holdings
        await holdings.look()
        problem = holdings.problem(holdings.folder_of(self._model))
        holdings.losses.note(self._folder, record, "its cache could not be saved", problem or cause)
        if not problem:
            self.note_failure(cause)

    def note_failure(self, cause: str) -> None:
        if not self._stats.failure:
            what = f'A snapshot of "{self._model.id}" was not kept in {self._holdings.root}'
            self._holdings.events.warn(f"{what}: {cause}.")
        self._stats.failure = f"its last snapshot was not kept: {cause}"

    # Restoring

    async def restore(self, work: m.Restore) -> m.Finished:
        """Check a snapshot and put it in a slot. Raises EngineError."""
        holdings = self._holdings
        snapshot = work.snapshot
        began = self._clock.now()
        snapshot.is_spare = False
        if snapshot in holdings:  # so that it is the last to make room meanwhile
            holdings.index.note_use(snapshot, self._clock.wall())
        try:
            is_intact = await holdings.verify(snapshot)
        except OSError as error:
            if not is_in_use(error):
                raise
            fault = Reason("another program keeps its snapshot from being read")
            return m.Finished(is_done=False, is_untouched=True, fault=fault)
        if not is_intact:
            self._announce("damaged", snapshot)
            return m.Finished(is_done=False, is_untouched=True)
        tier = holdings.tier_of(snapshot)
        try:
            async with tier.staged(snapshot, for_others=self._for_others) as path:
                if work.reset_to is not None:
                    await self._server.reset(work.slot, work.reset_to)
                await self._read(snapshot, path, work.slot)
        except OSError as error:
            cause = f"none can be made in {self._folder} ({error.strerror})"
            fault = Reason("its snapshot in RAM needs a link", cause)
            return m.Finished(is_done=False, is_untouched=True, fault=fault)
        seconds = self._clock.now() - began
        self._stats.restoring.add(snapshot.size, seconds)
        self._stats.restores += 1
        self._announce("restored", snapshot, seconds)
        return m.Finished()

    async def _read(self, snapshot: Snapshot, path: Path, slot: int) -> None:
        """Have the server read a file. Only its refusal shows that the file is at fault."""
        try:
            await self._server.restore(slot, path.name)
        except BaseException as error:  # the call is cancelled if its server is given up first
            if isinstance(error, EngineError) and error.status == HTTPStatus.BAD_REQUEST:
                self._holdings.discard(snapshot)
                self._announce("refused", snapshot)
            else:
                self._holdings.note_failed_restore(snapshot)
            raise
        self._holdings.note_restore(snapshot)
