"""Moving caches between one server's slots and the snapshot store.

No failure here fails a request: the worst that happens is that a prompt is evaluated again.
"""

import contextlib
import time
from pathlib import Path

from msgspec.structs import replace

from swapper.cache.prompts import CALL, MEDIA, REASONING, shared_length
from swapper.cache.records import Record, Scope, Snapshot
from swapper.cache.slots.placement import Slot
from swapper.cache.snapshots.store import Store
from swapper.cache.stats import CacheStats
from swapper.config.units import format_size
from swapper.engines.capabilities import Capabilities, EngineError, Fields, Lora, Slots
from swapper.system.hashing import digest
from swapper.system.storage import new_snapshot_path
from swapper.telemetry.events import Events

# The server keeps a checkpoint 4 tokens before a prompt's end, so going back 3 costs little.
CHEAP_REWIND = 3


class SnapshotMover:
    def __init__(
        self,
        model: str,
        server: Slots,
        capabilities: Capabilities,
        store: Store,
        key: str,
        identity: str,
        stats: CacheStats,
        events: Events,
    ) -> None:
        self._model, self._server, self._profile = model, server, capabilities
        self._store, self._key, self.identity = store, key, identity
        self.folder = store.folder_if_open(key) or store.root / key
        self._stats, self._events = stats, events

    @property
    def is_on(self) -> bool:
        return self._store.is_on and not self._stats.never_helps

    @property
    def disk_problem(self) -> str:
        return self._store.problem(self.folder)

    @property
    def rewind_limit(self) -> int | None:
        return 0 if self._stats.saves_only_window else self._profile.rewind_limit

    @property
    def may_rewind(self) -> bool:
        """Whether a save may need the request that filled the slot."""
        return self._profile.rewind_limit is not None or self._profile.file_sizes is not None

    def candidates(self, scope: Scope, text: bytes) -> list[Snapshot]:
        found = self._store.candidates(self.folder, self.identity, scope, text)
        found = [s for s in found if self._is_safe(s.record, s.size)]
        if self._stats.whole_replies_fail:
            return [snapshot for snapshot in found if snapshot.record.rewound] or found
        return found

    def holds(self, record: Record) -> bool:
        return any(other.record.text == record.text for other in self._like(record))

    def _like(self, record: Record) -> list[Snapshot]:
        found = self._store.candidates(self.folder, self.identity, record.scope, record.text)
        return [snapshot for snapshot in found if self._is_safe(snapshot.record, snapshot.size)]

    def _is_safe(self, record: Record, size: int) -> bool:
        """Some servers save one window, and later go back into what is missing."""
        sizes = self._profile.file_sizes
        return (
            not sizes or bool(record.token_digest) or sizes.holds_every_token(size, record.tokens)
        )

    async def extends(self, restored: Record, request: Fields | None) -> bool:
        """Whether the request starts with all the tokens of a restored last window."""
        with contextlib.suppress(EngineError):
            tokens = await self._server.tokens(request) if request else []
            return digest(tokens[: restored.tokens]) == restored.token_digest
        return False

    async def save(self, slot: Slot, request: Fields | None) -> Snapshot | None:
        """`request` is the one that filled the slot. The result holds all of the slot's record."""
        assert slot.record
        try:
            if slot.record.rewound:
                return await self._write(slot)
            if not self._stats.saves_only_window and (self.rewind_limit is None or not request):
                snapshot = await self._write(slot)
                if not self._stats.saves_only_window:  # which that may just have shown
                    return snapshot
            if request and slot.record:
                return await self._save_with_rewind(slot, slot.record, request)
        except EngineError as error:
            if error.status:
                self._note_failure(f"llama-server failed: {error}")
        return None

    async def _save_with_rewind(
        self, slot: Slot, record: Record, request: Fields
    ) -> Snapshot | None:
        """A restored hybrid cache helps only a prompt that extends it exactly, so save the part
        that will last, and the whole only where the next turn may repeat the reply as it was."""
        if self._stats.saves_only_window and MEDIA in record.text:
            return None  # an image's tokens can't be compared
        try:
            tokens, lasting = await self._server.lasting_tokens(request)
        except EngineError:
            return await self._write(slot)
        reply = record.text[record.prompt_end :]
        repeatable = CALL in reply or (lasting == len(tokens) and REASONING not in reply)
        whole = None
        if reply and repeatable and not self._stats.whole_replies_fail:
            whole = await self._write(slot)
        least = slot.restored.tokens if slot.restored else 0
        kept = tokens[: max(least, min(lasting, len(tokens) - CHEAP_REWIND))]
        if kept:
            slot.record, slot.dirty = None, True
            await self._server.rewind(slot.id, kept, record.scope.lora)
            slot.record = replace(
                record,
                text=record.text[: record.prompt_end],
                tokens=len(kept),
                rewound=True,
                token_digest=digest(kept) if self._profile.file_sizes else None,
            )
            slot.dirty = slot.saved = False
            rewound = await self._write(slot)
            return whole or rewound
        return whole

    async def _write(self, slot: Slot) -> Snapshot | None:
        record, stats = slot.record, self._stats
        assert record
        if stats.saves_only_window and not record.token_digest:
            return None
        others = self._like(record)
        for other in others:
            if other.record.text == record.text and other.record.rewound == record.rewound:
                slot.saved = True
                self._store.touch(other)
                return other
        kept = max((shared_length(o.record.text, record.text) for o in others), default=0)
        at_stake = record.tokens - (record.tokens_in(kept) if self.rewind_limit is None else 0)
        if not stats.worth_saving(record.tokens, at_stake):
            self._publish("skipped", record, stats.size_of(record.tokens), 0)
            return None
        if not await self._make_room(stats.size_of(record.tokens)):
            return None

        path, snapshot = new_snapshot_path(self.folder), None
        try:
            snapshot = await self._write_to(path, slot, record)
        except EngineError as error:
            if error.status:
                await self._explain_failure(f"llama-server could not write it ({error})")
        finally:
            if snapshot is None:
                self._store.discard_file(path, record)
        return snapshot

    async def _make_room(self, size: int) -> bool:
        try:
            if await self._store.folder(self._key) != self.folder:
                cause = f"another swapper has taken {self.folder}. Unload the model"
            elif await self._store.make_room(size):
                return True
            else:
                cause = (
                    f"there is no room for {format_size(size)} more. "
                    "Raise snapshots.maxSize, or free some of that disk"
                )
        except OSError as error:
            cause = f"{self.folder} can't be used ({error.strerror})"
        await self._explain_failure(cause)
        return False

    async def _write_to(self, path: Path, slot: Slot, record: Record) -> Snapshot | None:
        stats, began = self._stats, time.monotonic()
        tokens, size = await self._server.save(slot.id, path.name)
        seconds = time.monotonic() - began
        if not tokens:  # the server has dropped it
            slot.record = None
            return None
        if record.token_digest and tokens != record.tokens:
            return None  # it is not what the digest is of
        record = slot.record = replace(record, tokens=tokens)
        if size:
            stats.saving.add(size, seconds)
            stats.bytes_per_token = size / tokens
            if not self._is_safe(record, size):
                stats.saves_only_window = True
                return None
        snapshot = await self._store.add(
            path, size, self.identity, record, can_rewind=self.rewind_limit is None
        )
        if snapshot is None:
            await self._explain_failure(
                "it was cut short or too large. Check the disk's free space and snapshots.maxSize"
            )
            return None
        slot.saved, stats.failure = True, ""
        stats.saves += 1
        self._publish("saved", record, size, seconds)
        return snapshot

    async def restore(self, slot: Slot, snapshot: Snapshot, lora: Lora) -> bool:
        began = time.monotonic()
        self._store.touch(snapshot)
        if not await self._store.verify(snapshot):
            self._publish("damaged", snapshot.record, snapshot.size, 0)
            return False
        slot.record, slot.dirty = None, True
        try:
            # Other scales would drop the restored cache, and old checkpoints would corrupt it.
            if slot.lora != lora or (slot.used and self._profile.rewind_limit is not None):
                await self._server.reset(slot.id, lora)
                slot.lora = lora
            await self._server.restore(slot.id, snapshot.path.name)
        except EngineError:
            self._store.discard(snapshot)
            self._publish("refused", snapshot.record, snapshot.size, 0)
            await self.erase(slot)  # a refused restore leaves its cells behind
            return False
        slot.record, slot.saved, slot.dirty = snapshot.record, True, False
        slot.restored = snapshot.record if snapshot.record.token_digest else None
        self._stats.saves_only_window |= slot.restored is not None
        seconds = time.monotonic() - began
        self._stats.restoring.add(snapshot.size, seconds)
        self._stats.restores += 1
        self._publish("restored", snapshot.record, snapshot.size, seconds)
        return True

    async def erase(self, slot: Slot) -> None:
        slot.record, slot.dirty = None, True
        with contextlib.suppress(EngineError):
            await self._server.erase(slot.id)
            slot.dirty, slot.restored = False, None

    def announce_giving_up(self) -> None:
        self._events.warn(
            f'"{self._model}" made no use of several restored caches in a row, so it now runs '
            "without snapshots. Its chat template may change from one request to the next."
        )

    def _publish(self, action: str, record: Record, size: int, seconds: float) -> None:
        self._events.publish(
            "snapshot",
            model=self._model,
            action=action,
            session=record.conversation,
            tokens=record.tokens,
            bytes=size,
            seconds=seconds,
        )

    async def _explain_failure(self, cause: str) -> None:
        """What is wrong with the disk is the truer cause, and passes when that is mended."""
        await self._store.look()
        if not self.disk_problem:
            self._note_failure(cause)

    def _note_failure(self, cause: str) -> None:
        if not self._stats.failure:
            where = self._store.root
            self._events.warn(f'A snapshot of "{self._model}" was not kept in {where}: {cause}.')
        self._stats.failure = f"its last snapshot was not kept: {cause}"
