"""Moving caches between one server's slots and the snapshot store, and timing that."""

from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from msgspec.structs import replace

from swapper.cache.records import Record, Snapshot, is_safe
from swapper.cache.slots import messages as m
from swapper.cache.slots.stock import Stock
from swapper.cache.snapshots.slot_folder import SlotFolder
from swapper.cache.snapshots.store import Store
from swapper.cache.stats import CacheStats
from swapper.config.types import Model
from swapper.config.units import format_size
from swapper.engines.capabilities import EngineError, FileSizes, Slots
from swapper.engines.origin import Origin
from swapper.system.storage import new_snapshot_path


class _NotKept(Exception):
    """The file was cut short or too large."""


@dataclass
class SnapshotMover:
    model: Model
    server: Slots
    file_sizes: FileSizes | None
    store: Store
    slot_folder: SlotFolder
    identity: str
    origin: Origin
    stats: CacheStats
    reaches_ram: bool = True  # until a save shows that it doesn't, as in some containers

    @property
    def folder(self) -> Path:
        return self.slot_folder.real

    def stock(self) -> Stock:
        store = self.store
        return Stock(
            is_on=store.is_on,
            can_write=not store.problem_with(self.folder),
            ram_limit=store.ram.limit if self.reaches_ram else 0,
            by_scope=store.index.by_scope(self.folder, self.identity),
            offer=store.offer(),
        )

    def latest(self) -> Snapshot | None:
        """That of the conversation which this server's model had last."""
        own = (s for s in self.store.index.in_folder(self.folder) if s.identity == self.identity)
        lasting = (s for s in own if not (s.superseded or s.record.transient))
        safe = (s for s in lasting if is_safe(s.record, s.size, self.file_sizes))
        usable = (s for s in safe if not self.store.usability.why_not(s))
        return next(filter(self.store.offer().includes, usable), None)

    def note(self, action: m.Touch | m.Skip) -> None:
        if isinstance(action, m.Touch):
            self.store.touch(action.snapshot)
        else:
            cause = "its cache was not saved, as that would have taken longer than it spares"
            self.store.losses.note(self.folder, action.record, cause)
            self.store.announce(self.model.id, "skipped", self._plan(action.record, action.size))

    def _plan(self, record: Record, size: int) -> Snapshot:
        path = new_snapshot_path(self.folder)
        return Snapshot(
            record, self.identity, path, size, self.store.clock.wall(), origin=self.origin
        )

    # Saving

    async def save(self, work: m.Save) -> m.Finished:
        try:
            if work.replaces and work.replaces.is_in_ram:
                self.store.discard(work.replaces)
            cause = await self._claim()
            if not cause and (result := await self._save_to_ram(work)):
                return result
            if work.is_ahead:
                return m.Finished(is_done=False)
            planned = self._plan(work.record, self.stats.size_of(work.record.tokens))
            if not cause and not await self.store.room.make_on_disk(planned.size):
                fix = "Raise snapshots.maxSize, or free some of that disk"
                cause = f"there is no room for {format_size(planned.size)} more. {fix}"
            if not cause:
                return await self._write(planned, planned.path, work)
        except _NotKept:
            cause = (
                "it was cut short or too large. Check the disk's free space and snapshots.maxSize"
            )
        except EngineError as error:
            if not error.status:
                return m.Finished(is_done=False)
            cause = f"its server could not write it ({error})"
        await self._explain_failure(cause, work.record)
        return m.Finished(is_done=False)

    async def _claim(self) -> str:
        """Returns why its folder can't be had, if so."""
        try:
            if await self.store.claim(self.model) != self.folder:
                return f"another swapper has taken {self.folder}. Unload the model"
        except OSError as error:
            return f"{self.folder} can't be used ({error.strerror})"
        return ""

    async def _save_to_ram(self, work: m.Save) -> m.Finished | None:
        """None if the disk must be tried. Raises EngineError if the server doesn't answer."""
        store, stats = self.store, self.stats
        planned = self._plan(work.record, stats.room_for(work.record.tokens))
        planned.is_in_ram = True
        if work.next_up:
            store.room.expect(work.next_up)
        options = {"can_rewind": work.can_rewind, "pushes_out": not work.is_ahead}
        if not self.reaches_ram or not await store.room.make_in_ram(planned, **options):
            return None
        receiving = store.ram.receiving(planned, for_others=self.slot_folder.is_open)
        try:
            async with receiving as (link, file):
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
            if planned not in store:
                store.ram.drop(planned)
        return None

    def _note_ram_out_of_reach(self) -> None:
        if not self.stats.has_missed_ram:
            cause = f"its server can't write in {self.store.ram.folder.base}"
            self.store.events.warn(f'Snapshots of "{self.model.id}" go to the disk, as {cause}.')
        self.reaches_ram, self.stats.has_missed_ram = False, True

    async def _write(self, snapshot: Snapshot, path: Path, work: m.Save) -> m.Finished:
        """Raises _NotKept and EngineError."""
        stats, began = self.stats, self.store.clock.now()
        try:
            tokens, size = await self.server.save(work.slot, path.name)
            record, seconds = replace(work.record, tokens=tokens), self.store.clock.now() - began
            if not tokens or (record.token_digest and record != work.record):
                return m.Finished(count=tokens)  # it is gone, or not what the digest is of
            if size:
                stats.saving.add(size, seconds)
                stats.note_file(tokens, size)
                if not is_safe(record, size, self.file_sizes):
                    return m.Finished(count=tokens, is_partial=True)
            snapshot.record, snapshot.size, snapshot.used_at = record, size, self.store.clock.wall()
            if not await self.store.add(snapshot, can_rewind=work.can_rewind):
                raise _NotKept
        finally:
            if snapshot not in self.store and not snapshot.is_in_ram:
                self.store.disk.drop(snapshot)
        stats.saves, stats.failure = stats.saves + (not work.is_ahead), ""
        self.store.announce(self.model.id, "saved", snapshot, seconds)
        return m.Finished(count=tokens, is_stored=True)

    async def _explain_failure(self, cause: str, record: Record) -> None:
        """What is wrong with the disk is the truer cause, and passes when that is mended."""
        await self.store.look()
        lost = f"its cache could not be saved: {self.store.problem(self.model) or cause}"
        self.store.losses.note(self.folder, record, lost)
        if not self.store.problem(self.model):
            self.note_failure(cause)

    def note_failure(self, cause: str) -> None:
        if not self.stats.failure:
            what = f'A snapshot of "{self.model.id}" was not kept in {self.store.root}'
            self.store.events.warn(f"{what}: {cause}.")
        self.stats.failure = f"its last snapshot was not kept: {cause}"

    # Restoring

    async def restore(self, work: m.Restore) -> m.Finished:
        store, snapshot, began = self.store, work.snapshot, self.store.clock.now()
        untouched = m.Finished(is_done=False, is_untouched=True)
        if snapshot in store:  # so that it is the last to make room meanwhile
            store.index.note_use(snapshot, self.store.clock.wall())
        if snapshot.is_in_ram:
            await self._claim()  # for the link
        if not await store.verify(snapshot):
            store.announce(self.model.id, "damaged", snapshot)
            return untouched
        staged = store.tier_of(snapshot).staged(snapshot, for_others=self.slot_folder.is_open)
        try:
            async with staged as path:
                if work.reset_to is not None:
                    await self.server.reset(work.slot, work.reset_to)
                await self._read(snapshot, path, work.slot)
        except OSError as error:
            cause = f"none can be made in {self.folder} ({error.strerror})"
            untouched.fault = f"its snapshot in RAM needs a link: {cause}"
            return untouched
        finally:
            store.room.note_restored(snapshot)
        self.stats.restoring.add(snapshot.size, seconds := self.store.clock.now() - began)
        self.stats.restores += 1
        store.announce(self.model.id, "restored", snapshot, seconds)
        return m.Finished()

    async def _read(self, snapshot: Snapshot, path: Path, slot: int) -> None:
        """Raises EngineError. Only the server's own refusal shows that the file is at fault."""
        try:
            await self.server.restore(slot, path.name)
        except BaseException as error:  # the call is cancelled if its server is given up first
            if isinstance(error, EngineError) and error.status == HTTPStatus.BAD_REQUEST:
                self.store.discard(snapshot)
                self.store.announce(self.model.id, "refused", snapshot)
            else:
                self.store.note_failed_restore(snapshot)
            raise
        self.store.note_restore(snapshot)
