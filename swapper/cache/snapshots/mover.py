"""Moving caches between one server's slots and the snapshot store, and timing that."""

import time
from dataclasses import dataclass
from pathlib import Path

from anyio.to_thread import run_sync
from msgspec.structs import replace

from swapper.cache.records import Record, Scope, Snapshot, is_safe
from swapper.cache.slots import messages as m
from swapper.cache.snapshots import files
from swapper.cache.snapshots.slot_folder import SlotFolder
from swapper.cache.snapshots.store import Store
from swapper.cache.stats import CacheStats
from swapper.config.types import Model
from swapper.config.units import format_size
from swapper.engines.capabilities import EngineError, FileSizes, Slots
from swapper.engines.origin import Origin
from swapper.system.storage import new_snapshot_path
from swapper.telemetry.events import Events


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
    events: Events

    @property
    def folder(self) -> Path:
        return self.slot_folder.real

    def is_on(self) -> bool:
        return self.store.is_on

    def can_write(self) -> bool:
        return not self.store.problem(self.model)

    def near(self, scope: Scope, text: bytes) -> list[Snapshot]:
        return self.store.candidates(self.folder, self.identity, scope, text)

    def note(self, action: m.Touch | m.Skip) -> None:
        if isinstance(action, m.Touch):
            self.store.touch(action.snapshot)
        else:
            cause = "its cache was not saved, as that would have taken longer than it spares"
            self.store.losses.note(self.folder, action.record, cause)
            announce(self.events, self.model, "skipped", action.record, action.size)

    async def save(self, work: m.Save) -> m.Finished:
        result, path = m.Finished(is_done=False), new_snapshot_path(self.folder)
        if cause := await self._make_room(self.stats.size_of(work.record.tokens)):
            await self._explain_failure(cause, work.record)
            return result
        try:
            result = await self._write(path, work)
        except EngineError as error:
            if error.status:
                await self._explain_failure(f"its server could not write it ({error})", work.record)
        finally:
            if not result.is_stored:
                self.store.discard_file(path, work.record)
        return result

    async def _make_room(self, size: int) -> str:
        """Returns why there is none, if so."""
        try:
            if await self.store.claim(self.model) != self.folder:
                return f"another swapper has taken {self.folder}. Unload the model"
            has_room = await self.store.make_room(size)
        except OSError as error:
            return f"{self.folder} can't be used ({error.strerror})"
        fix = "Raise snapshots.maxSize, or free some of that disk"
        return "" if has_room else f"there is no room for {format_size(size)} more. {fix}"

    async def _write(self, path: Path, work: m.Save) -> m.Finished:
        stats, began = self.stats, time.monotonic()
        tokens, size = await self.server.save(work.slot, path.name)
        record, seconds = replace(work.record, tokens=tokens), time.monotonic() - began
        if not tokens or (record.token_digest and record != work.record):
            return m.Finished(count=tokens)  # it is gone, or not what the digest is of
        if size:
            stats.saving.add(size, seconds)
            stats.note_file(tokens, size)
            if not is_safe(record, size, self.file_sizes):
                return m.Finished(count=tokens, is_partial=True)
        snapshot = Snapshot(record, self.identity, path, size, time.time(), origin=self.origin)
        if not await self.store.add(snapshot, can_rewind=work.can_rewind):
            fix = "Check the disk's free space and snapshots.maxSize"
            await self._explain_failure(f"it was cut short or too large. {fix}", record)
            return m.Finished(count=tokens)
        stats.saves, stats.failure = stats.saves + 1, ""
        announce(self.events, self.model, "saved", record, size, seconds)
        return m.Finished(count=tokens, is_stored=True)

    async def restore(self, work: m.Restore) -> m.Finished:
        snapshot, began = work.snapshot, time.monotonic()
        self.store.touch(snapshot)
        if not await self.store.verify(snapshot):
            announce(self.events, self.model, "damaged", snapshot.record, snapshot.size)
            return m.Finished(is_done=False, is_untouched=True)
        if self.slot_folder.is_open:
            await run_sync(files.let_others_read, snapshot.path)
        try:
            if work.reset_to is not None:
                await self.server.reset(work.slot, work.reset_to)
            await self.server.restore(work.slot, snapshot.path.name)
        except EngineError:
            self.store.discard(snapshot)
            announce(self.events, self.model, "refused", snapshot.record, snapshot.size)
            raise
        self.stats.restoring.add(snapshot.size, seconds := time.monotonic() - began)
        self.stats.restores += 1
        announce(self.events, self.model, "restored", snapshot.record, snapshot.size, seconds)
        return m.Finished()

    async def _explain_failure(self, cause: str, record: Record) -> None:
        """What is wrong with the disk is the truer cause, and passes when that is mended."""
        await self.store.look()
        lost = f"its cache could not be saved: {self.store.problem(self.model) or cause}"
        self.store.losses.note(self.folder, record, lost)
        if self.can_write():
            self.note_failure(cause)

    def note_failure(self, cause: str) -> None:
        if not self.stats.failure:
            where = self.store.root
            self.events.warn(f'A snapshot of "{self.model.id}" was not kept in {where}: {cause}.')
        self.stats.failure = f"its last snapshot was not kept: {cause}"


def announce(
    events: Events, model: Model, action: str, record: Record, size: int, seconds: float = 0
) -> None:
    about = {"session": record.conversation, "tokens": record.tokens, "bytes": size}
    events.publish("snapshot", model=model.id, action=action, **about, seconds=seconds)
