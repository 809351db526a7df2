"""The conversations that swapper remembers, in slots and in snapshots."""

import gc
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

import anyio
import msgspec

from swapper.cache.caches import Stored
from swapper.cache.prompts import opening_words
from swapper.cache.records import Left, Record, ToForget
from swapper.cache.server_cache import InSlot
from swapper.cache.transcripts import Transcript
from swapper.runtime.differences import Differences
from swapper.runtime.models.managed import Models
from swapper.runtime.models.process import Process
from swapper.runtime.requests.leases import Requests
from swapper.runtime.services import Services
from swapper.runtime.turns import Turns
from swapper.telemetry.status import Session, ShownSession


@dataclass
class _Copies:
    """Where one conversation is kept."""

    snapshots: list[Stored] = field(default_factory=list)
    in_slots: dict[str, InSlot] = field(default_factory=dict)  # by model
    # The latest of them.
    record: Record | None = None
    model: str | None = None
    used_at: float = 0.0

    def note(self, record: Record, model: str | None, touched_at: float) -> None:
        """`touched_at` stands in for the time of a last request that its release didn't note."""
        used_at = record.last_turn.at if record.last_turn else touched_at
        if self.record is None or used_at > self.used_at:
            self.record = record
            self.model = model
            self.used_at = used_at

    def with_reply(self) -> Record:
        """The latest record, or the whole one that it was cut back from."""
        assert self.record
        if self.record.rewound:
            for stored in self.snapshots:
                other = stored.record
                if not other.rewound and other.text[: other.prompt_end] == self.record.text:
                    return other
        return self.record

    def mentions(self, words: str, *, with_text: bool) -> bool:
        """Whether its row has each of the words, in any case."""
        assert self.record
        row = [self.record.conversation, self.record.session, self.model]
        if with_text:
            row.append(opening_words(self.record.text))
        text = " ".join(filter(None, row)).casefold()
        return all(word in text for word in words.casefold().split())

    def describe(self, *, with_text: bool) -> Session:
        record = self.record
        assert record
        in_slot = self.in_slots.get(self.model or "")
        is_usable = self.in_slots or any(not stored.unusable for stored in self.snapshots)
        counted = record.last_turn.tokens if record.last_turn else None
        is_bound = in_slot and not in_slot.is_counted and in_slot.record.tokens == record.tokens
        return Session(
            id=record.conversation,
            session=record.session,
            model=self.model,
            opening=opening_words(record.text) if with_text else None,
            tokens=counted or record.tokens,
            tokens_exact=not is_bound,
            slot=in_slot.slot if in_slot else None,
            snapshots=len(self.snapshots),
            bytes=sum(stored.size for stored in self.snapshots),
            memory_bytes=sum(stored.size_in_ram for stored in self.snapshots),
            last_used=self.used_at,
            unusable="" if is_usable else self.snapshots[-1].unusable,
        )


class Sessions:
    def __init__(
        self,
        services: Services,
        models: Models,
        turns: Turns,
        requests: Requests,
        differences: Differences,
    ) -> None:
        self._differences = differences
        self._services = services
        self._caches = services.caches
        self._models = models
        self._turns = turns
        self._requests = requests

    def of(
        self, owner: str, *, with_text: bool, limit: int | None = None, search: str = ""
    ) -> list[Session]:
        """One key's conversations whose rows have the words of `search`, the latest first."""
        found = self._latest(owner, None if search else limit)
        if search:
            found = [copies for copies in found if copies.mentions(search, with_text=with_text)]
        return [copies.describe(with_text=with_text) for copies in found[:limit]]

    def show(self, owner: str, name: str) -> ShownSession | None:
        """One key's latest conversation with this id or session name, and its text."""
        for copies in self._latest(owner, None):
            record = copies.with_reply()
            if name in (record.conversation, record.session):
                listed = msgspec.structs.asdict(copies.describe(with_text=True))
                return ShownSession(**listed, messages=Transcript.of(record.text).shown())
        return None

    def _latest(self, owner: str, at_least: int | None) -> list[_Copies]:
        """Each conversation's copies, the latest first."""
        found: defaultdict[str, _Copies] = defaultdict(_Copies)
        models = (model.as_run for model in self._models.configured())
        # Snapshots go first, as a model's slot may hold a copy of its twin's conversation.
        for stored in self._caches.stored_for(owner, models, at_least):
            copies = found[stored.record.conversation]
            copies.snapshots.append(stored)
            copies.note(stored.record, stored.model, stored.used_at)
        for process in self._turns.processes():
            model = process.model.id
            for held in process.cache.conversations() if process.cache else ():
                if held.record.scope.owner == owner:
                    copies = found[held.record.conversation]
                    copies.in_slots[model] = held
                    copies.note(held.record, model, self._services.clock.wall_at(held.used_at))
        return sorted(found.values(), key=lambda copies: -copies.used_at)

    # Forgetting

    def withhold(self, to_forget: ToForget | None) -> None:
        """Until the next call, the snapshots that it covers are not listed, offered or restored."""
        self._caches.withhold(to_forget)

    async def forget(self, to_forget: ToForget) -> tuple[set[str], list[Left]]:
        """Returns the conversations' ids, and what other swappers have of their like.

        Raises OSError if a copy may be left on the disk.
        """
        self._requests.forget(to_forget)
        self._differences.forget(to_forget)
        caches = {process: process.cache for process in self._turns.processes() if process.cache}
        with self._caches.withholding(to_forget), anyio.CancelScope(shield=True):
            in_slots = {process: await cache.forget(to_forget) for process, cache in caches.items()}
            self._differences.forget(to_forget)  # of requests that have got a slot meanwhile
            stored = await self._caches.forget(to_forget, (process.model for process in caches))
        for process, conversations in in_slots.items():
            had_some = bool(conversations) or process.model.id in stored.models
            if self._has_ram_cache(process) and (had_some or self._has_served(process, to_forget)):
                await self._empty_ram_cache(process)
        gc.collect()  # a request that ended with an error may linger in a reference cycle
        return stored.conversations.union(*in_slots.values()), stored.left

    @staticmethod
    def _has_ram_cache(process: Process) -> bool:
        found = process.loaded.server.capabilities if process.loaded else None
        return found is not None and found.has_ram_cache

    def _has_served(self, process: Process, to_forget: ToForget) -> bool:
        """Whether it has seen a prompt of a key of which all is to be forgotten."""
        started = self._services.clock.wall_at(process.life.started_at)
        return any(to_forget.covers(owner, None, None, started) for owner in process.use.owners)

    async def _empty_ram_cache(self, process: Process) -> None:
        """llama-server has no route for that. A busy one stops when its replies have finished."""
        name = process.model.id
        if self._models[name].process is process:
            self._turns.restart(name, "its RAM cache holds a forgotten conversation")
            if self._turns.scheduler.turns[name].phase == "stopping":
                await process.life.gone.wait()

    # Other nodes

    async def export_snapshot(
        self, name: str, identity: str | None, rank: Callable[[Record], int]
    ) -> AsyncIterator[bytes] | None:
        """The model's snapshot that ranks highest above 0, as a stream for another node."""
        if name not in self._services.config.models:
            return None
        model = self._models[name]
        running = model.process.cache if model.process else None
        return await model.history.cache.export(model.as_run, running, identity, rank)

    async def import_snapshot(
        self, name: str, chunks: AsyncIterator[bytes], is_forgotten: Callable[[Record], bool]
    ) -> bool:
        """Returns whether it is kept. Raises OSError and ValueError."""
        model = self._models[name]
        return await model.history.cache.receive(model.as_run, chunks, is_forgotten)
