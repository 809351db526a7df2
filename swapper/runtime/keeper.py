"""Moving caches between one server's slots and the snapshot store.

No failure here fails a request: the worst that happens is that a prompt is evaluated again.
"""

import contextlib
import time
from pathlib import Path

from msgspec.structs import replace

from swapper.backends.llama import Fields, LlamaError, LlamaServer, Lora
from swapper.backends.probe import Profile
from swapper.config.units import format_size
from swapper.runtime.events import Events
from swapper.sessions.payoff import Payoff
from swapper.sessions.placement import Slot
from swapper.sessions.prompts import CALL, REASONING, shared_length
from swapper.sessions.records import Record, Scope, Snapshot
from swapper.sessions.store import Store

# The server keeps a checkpoint 4 tokens before a prompt's end, so going back 3 costs little.
CHEAP_REWIND = 3


class Keeper:
    def __init__(
        self,
        model: str,
        server: LlamaServer,
        profile: Profile,
        store: Store,
        folder: Path,
        identity: str,
        payoff: Payoff,
        events: Events,
    ) -> None:
        self._model, self._server, self._profile = model, server, profile
        self._store, self.folder, self.identity = store, folder, identity
        self._payoff, self._events = payoff, events
        self._warned: set[str] = set()

    def candidates(self, scope: Scope, text: bytes) -> list[Snapshot]:
        found = self._store.candidates(self.folder, self.identity, scope, text)
        if self._payoff.whole_replies_fail:
            return [snapshot for snapshot in found if snapshot.record.rewound] or found
        return found

    def holds(self, record: Record) -> bool:
        found = self._store.candidates(self.folder, self.identity, record.scope, record.text)
        return any(snapshot.record.text == record.text for snapshot in found)

    async def save(self, slot: Slot, request: Fields | None) -> Snapshot | None:
        """`request` is the one that filled the slot. The result holds all of the slot's record."""
        assert slot.record
        try:
            if self._profile.rewind_limit is None or request is None or slot.record.rewound:
                return await self._write(slot)
            return await self._save_with_rewind(slot, slot.record, request)
        except LlamaError:
            return None

    async def _save_with_rewind(
        self, slot: Slot, record: Record, request: Fields
    ) -> Snapshot | None:
        """A restored hybrid cache helps only a prompt that extends it exactly, so save the part
        that will last, and the whole only where the next turn may repeat the reply as it was."""
        try:
            tokens, lasting = await self._server.lasting_tokens(request)
        except LlamaError:
            return await self._write(slot)
        reply = record.text[record.prompt_end :]
        repeatable = CALL in reply or (lasting == len(tokens) and REASONING not in reply)
        whole = None
        if reply and repeatable and not self._payoff.whole_replies_fail:
            whole = await self._write(slot)
        kept = tokens[: min(lasting, len(tokens) - CHEAP_REWIND)]
        if kept:
            slot.record, slot.dirty = None, True
            await self._server.rewind(slot.id, kept, record.scope.lora)
            text = record.text[: record.prompt_end]
            slot.record = replace(record, text=text, tokens=len(kept), rewound=True)
            slot.dirty = slot.saved = False
            rewound = await self._write(slot)
            return whole or rewound
        return whole

    async def _write(self, slot: Slot) -> Snapshot | None:
        record, payoff = slot.record, self._payoff
        assert record
        others = self._store.candidates(self.folder, self.identity, record.scope, record.text)
        can_rewind = self._profile.rewind_limit is None
        for other in others:
            if other.record.text == record.text and other.record.rewound == record.rewound:
                slot.saved = True
                self._store.touch(other)
                return other
        kept = max((shared_length(o.record.text, record.text) for o in others), default=0)
        at_stake = record.tokens - (record.tokens_in(kept) if can_rewind else 0)
        if not payoff.worth_saving(record.tokens, at_stake):
            self._publish("skipped", record, payoff.size_of(record.tokens), 0)
            return None
        if not await self._store.make_room(size := payoff.size_of(record.tokens)):
            self._warn_once(
                "room",
                f"there is no room for {format_size(size)} more. "
                "Raise snapshots.maxSize, or free some of that disk",
            )
            return None

        path, began = self._store.new_path(self.folder), time.monotonic()
        snapshot = None
        try:
            saved = await self._server.save(slot.id, path.name)
            if not saved.tokens:  # the server has dropped it
                slot.record = None
                return None
            seconds = time.monotonic() - began
            record = slot.record = replace(record, tokens=saved.tokens)
            if saved.size:
                payoff.saving.add(saved.size, seconds)
                payoff.bytes_per_token = saved.size / saved.tokens
            snapshot = await self._store.add(
                path, saved.size, self.identity, record, can_rewind=can_rewind
            )
        finally:
            if snapshot is None:
                self._store.discard_file(path)
        if snapshot is None:
            self._warn_once(
                "write",
                "it was cut short or too large. Check the disk's free space and snapshots.maxSize",
            )
            return None
        slot.saved = True
        payoff.saves += 1
        self._publish("saved", record, saved.size, seconds)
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
        except LlamaError:
            self._store.discard(snapshot)
            self._publish("refused", snapshot.record, snapshot.size, 0)
            await self.erase(slot)  # a refused restore leaves its cells behind
            return False
        slot.record, slot.saved, slot.dirty = snapshot.record, True, False
        seconds = time.monotonic() - began
        self._payoff.restoring.add(snapshot.size, seconds)
        self._payoff.restores += 1
        self._publish("restored", snapshot.record, snapshot.size, seconds)
        return True

    async def erase(self, slot: Slot) -> None:
        slot.record, slot.dirty = None, True
        with contextlib.suppress(LlamaError):
            await self._server.erase(slot.id)
            slot.dirty = False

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

    def _warn_once(self, topic: str, why: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            where = self._store.root
            self._events.warn(f'A snapshot of "{self._model}" was not kept in {where}: {why}.')
