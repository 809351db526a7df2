"""The slots of one running llama-server, and the requests that queue for them.

One task does all placing and preparing, so a request never sees a cache that is half moved.
"""

import contextlib
import math
import time
from bisect import insort
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import anyio

from swapper.cache.records import Forgetting, Record, Scope, Snapshot
from swapper.cache.slots.grants import Grant
from swapper.cache.slots.placement import (
    Blocked,
    NeedsCount,
    Placement,
    Slot,
    SlotRequest,
    allowed_slots,
    place,
)
from swapper.cache.slots.reuse import record_reuse
from swapper.cache.slots.tags import lora_for, no_slot_with, tags_of_slot
from swapper.cache.snapshots.mover import SnapshotMover
from swapper.config.types import Model
from swapper.engines.capabilities import Capabilities, EngineError, Fields, Slots
from swapper.errors import Refusal, internal_error
from swapper.runtime.calls import Call, Conversation, Outcome
from swapper.runtime.history import History
from swapper.telemetry.events import Events
from swapper.telemetry.jobs import Jobs

# Each look at /slots resets the timer by which the server notices that a client has left, so after
# a few quick looks they must be over a second apart.
LINGER_CHECKS = (0.01, 0.03, 0.06, 0.1)
SLOW_LINGER_CHECK = 1.25


class ServerGone(Exception):
    """The server ended before the request began, so the request queues again."""


@dataclass(eq=False)
class _Waiter:
    call: Call
    asks: Conversation
    done: anyio.Event = field(default_factory=anyio.Event)
    result: Grant | Exception | None = None
    exact_tokens: int | None = None
    left: bool = False


class SlotPool:
    def __init__(
        self,
        model: Model,
        server: Slots,
        capabilities: Capabilities,
        mover: SnapshotMover | None,
        history: History,
        jobs: Jobs,
        events: Events,
    ) -> None:
        self.model, self.capabilities, self.mover = model, capabilities, mover
        self._server, self._history, self._jobs, self._events = server, history, jobs, events
        self._has_ram_cache = capabilities.has_ram_cache
        # A slot that has never run anything has no scales, which counts as different from any.
        lora = None if capabilities.default_lora else ()
        self.slots = [Slot(index, lora=lora) for index in range(capabilities.slots)]
        # A queue for each choice of slots, so that one tag's backlog doesn't hold up another's.
        self._queues: defaultdict[tuple[str | None, int | None], list[_Waiter]] = defaultdict(list)
        self._grants: dict[Grant, Call] = {}
        self._requests: dict[Slot, Fields | None] = {}  # what filled each slot
        self._lingering: set[Slot] = set()
        self._forgotten: set[Slot] = set()  # to be overwritten as soon as they are free
        self._has_guessed = False  # which slot an unpinned request took
        self._scopes: set[Scope] = set()
        self._wake = anyio.Event()
        self._turn = anyio.Lock(fast_acquire=True)
        self._draining = False
        self._closed: Exception | None = None
        self._active_at = self._saved_for_sleep = time.monotonic()
        self.retag()

    @property
    def can_save(self) -> bool:
        return self.mover is not None and self.mover.is_on

    @property
    def lingers(self) -> bool:
        return bool(self._lingering)

    def retag(self) -> None:
        for slot in self.slots:
            slot.tags = tags_of_slot(self.model, self._history, slot.id)
        self._wake.set()

    def set_draining(self, draining: bool) -> None:
        self._draining = draining
        self._wake.set()

    async def acquire(self, call: Call, asks: Conversation) -> Grant:
        if self._closed:
            raise self._closed.with_traceback(None)
        waiter = _Waiter(call, asks)
        asked = None if asks.slot is None else asks.slot % len(self.slots)
        queue = self._queues[asks.tag, asked]
        insort(queue, waiter, key=lambda other: other.call.number)
        self._wake.set()
        try:
            await waiter.done.wait()
        except BaseException:
            waiter.left = True
            if waiter in queue:
                queue.remove(waiter)
            if isinstance(waiter.result, Grant):
                self.release(call, waiter.result, Outcome())
            self._wake.set()
            raise
        if not isinstance(waiter.result, Grant):
            raise waiter.result or ServerGone()
        return waiter.result

    def release(self, call: Call, grant: Grant, outcome: Outcome) -> None:
        placement, slot = grant.placement, grant.placement.slot
        del self._grants[grant]
        self._active_at = time.monotonic()
        if outcome.end == "refused":
            slot.lora = None
        elif outcome.end != "unsent":
            self._note_contents(call, grant, outcome)
        if call.is_forgotten:
            self._forget_slots([slot, *placement.borrowed])
        if outcome.usage:
            could_save = self.can_save
            record_reuse(call, grant.placement, grant.pinned, outcome.usage, self._history.stats)
            if self.mover and could_save and not self.can_save:
                self.mover.announce_giving_up()
        held = [slot, *placement.borrowed]
        if outcome.end == "abandoned" and not isinstance(self._closed, ServerGone):
            self._lingering.update(held)
            self._jobs.start("watching a slot", self._linger, held, grant.pinned)
        else:
            self._free(held)

    def close(self, error: Exception) -> None:
        """Turn away whoever has no slot yet."""
        self._closed = error
        for queue in self._queues.values():
            for waiter in queue:
                waiter.result = error
                waiter.done.set()
        self._queues.clear()

    async def forget(self, forgetting: Forgetting) -> set[str]:
        """Returns the ids, once no save of theirs is under way. Running replies go on unsaved."""
        async with self._turn:
            slots = [s for s in self.slots if s.record and forgetting.covers_record(s.record)]
            found = {slot.record.conversation for slot in slots if slot.record}
            for grant, call in self._grants.items():
                if forgetting.covers(call.owner, grant.conversation, grant.want.session):
                    call.is_forgotten = True
                    found.add(grant.conversation)
            self._forget_slots(slots)
            if slots and not self._closed:  # a request would hold up the server's exit
                await self._tidy()
        return found

    async def save_idle(self, is_meant: Callable[[Record], bool] = lambda record: True) -> None:
        async with self._turn:
            for slot in sorted(self.slots, key=lambda slot: slot.used_at):
                if not slot.busy and slot.record and is_meant(slot.record):
                    await self._save(slot)

    async def save_all(self) -> None:
        """Before a stop. A request whose client has left gets a moment to end, and no more."""
        with anyio.move_on_after(sum(LINGER_CHECKS) + 0.05):
            while self._lingering and self.can_save:
                await anyio.sleep(LINGER_CHECKS[0])
        await self.save_idle()
        self.close(ServerGone())

    async def run(self) -> None:
        """Until it is cancelled. After a fault it may be run again."""
        while True:
            async with self._turn:
                await self._tidy()
                while await self._serve_next():
                    pass
            if self._draining and self._grants and not any(self._queues.values()):
                await self.save_idle()  # so that only the last replies are left to save
            while not self._wake.is_set():
                with anyio.move_on_after(self._time_until_it_may_sleep()) as waiting:
                    await self._wake.wait()
                if waiting.cancelled_caught:
                    await self.save_idle()
                    self._active_at = self._saved_for_sleep = time.monotonic()
            self._wake = anyio.Event()

    # Placing

    async def _serve_next(self) -> bool:
        """Give a slot to the oldest request that can have one. False if none can."""
        owed: set[int] = set()  # slots that an older request waits for
        for queue in sorted(filter(None, self._queues.values()), key=lambda q: q[0].call.number):
            waiter = queue[0]
            try:
                want = self._want(waiter, owed)
                plan = self._place(want)
            except Exception as error:
                if not isinstance(error, Refusal):
                    error = internal_error(self._events.fault("choosing a slot", error))
                queue.pop(0).result = error
                waiter.done.set()
                return True
            if isinstance(plan, NeedsCount):
                waiter.exact_tokens = await self._count(waiter.asks)
                return True
            if isinstance(plan, Blocked):
                waiter.call.waits_for = plan.reason
                if plan.by_pool:
                    return False
                owed |= want.allowed
                continue
            del queue[0]
            try:
                await self._grant(waiter, want, plan)
            finally:  # with no result, if the server has died meanwhile
                waiter.done.set()
            return True
        return False

    def _place(self, want: SlotRequest) -> Placement | Blocked | NeedsCount:
        mover, capabilities, stats = self.mover, self.capabilities, self._history.stats
        if not (mover and mover.is_on):
            return place(want, self.slots, [], capabilities, stats, can_save=False)
        if mover.rewind_limit != capabilities.rewind_limit:
            capabilities = replace(capabilities, rewind_limit=mover.rewind_limit)
        found = mover.candidates(want.scope, want.prompt.text)
        can_save = bool(found) or not mover.disk_problem  # a read-only disk still restores
        return place(want, self.slots, found, capabilities, stats, can_save=can_save)

    def _want(self, waiter: _Waiter, owed: set[int]) -> SlotRequest:
        asks = waiter.asks
        allowed = allowed_slots(self.slots, asks.tag, asks.slot)
        if not allowed:
            raise no_slot_with(asks.tag or "", self.model, self.slots)
        return SlotRequest(
            prompt=asks.prompt,
            scope=Scope(waiter.call.owner, lora_for(asks, self.model, self.capabilities)),
            allowed=allowed - owed,
            session=asks.session,
            hint=asks.hint,
            max_tokens=asks.max_tokens,
            exact_tokens=waiter.exact_tokens,
            use_cache=asks.use_cache,
            transient=asks.transient,
            choices=asks.choices if asks.choices <= len(self.slots) else 1,  # else it gets a 400
            alone=waiter.call.alone,
        )

    async def _count(self, asks: Conversation) -> int:
        prompt = asks.prompt
        with contextlib.suppress(EngineError):
            if asks.source is not None and not prompt.media:
                return len(await self._server.tokens(asks.source))
            text = prompt.text.decode(errors="replace")
            return len(await self._server.tokens({"prompt": text})) + prompt.overhead
        return len(prompt.text) + prompt.overhead

    async def _grant(self, waiter: _Waiter, want: SlotRequest, plan: Placement) -> None:
        call, slot, began = waiter.call, plan.slot, time.monotonic()
        pinned = self._must_pin(waiter.asks, want.scope)
        for held in (slot, *plan.borrowed):
            held.busy, held.reserved = True, plan.reserved if held is slot else 0
        call.waits_for = "its cache to be put in a slot"
        call.cache, call.reason = plan.cache, plan.reason
        try:
            if self.mover and self.can_save:
                await self._prepare(call, want, plan, self.mover)
            if self.mover and slot.restored:
                await self._check_window(call, waiter.asks, slot, slot.restored, self.mover)
        except Exception as error:
            call.cache, call.reason = "miss", self._events.fault("preparing a slot", error)
            slot.record, slot.dirty = None, True
        if not pinned:
            call.cache, call.reason, self._has_guessed = None, "", True
        call.restore_seconds += time.monotonic() - began
        call.slot = slot.id if pinned else None

        grant = Grant(plan, want, pinned)
        self._grants[grant], call.conversation_id = call, grant.conversation
        waiter.result = grant
        if waiter.left or self._closed:
            self.release(call, grant, Outcome())
            waiter.result = self._closed

    async def _prepare(
        self, call: Call, want: SlotRequest, plan: Placement, mover: SnapshotMover
    ) -> None:
        slot, source = plan.slot, plan.match and plan.match.source
        copy = None
        if isinstance(source, Slot) and source is not slot and source.record:
            copy = await mover.save(source, None)  # as it is: the match was made with this record
            if mover.rewind_limit is not None and self._requests.get(source):
                source.saved = False  # its rewound snapshot is still to be made
        for other in plan.save:
            await self._save(other)
        for other in plan.erase:
            await mover.erase(other)
        if source is not None and source is not slot:
            snapshot = source if isinstance(source, Snapshot) else copy
            if snapshot and await mover.restore(slot, snapshot, want.scope.lora):
                self._requests[slot] = None
            else:
                call.cache, call.reason = "miss", "its snapshot was damaged or could not be kept"
        if slot.dirty or (slot.record and slot.record.scope != want.scope):
            await mover.erase(slot)

    async def _check_window(
        self, call: Call, asks: Conversation, slot: Slot, restored: Record, mover: SnapshotMover
    ) -> None:
        """The server would go back into cells that the restored file did not hold."""
        if not await mover.extends(restored, None if asks.prompt.media else asks.source):
            await mover.erase(slot)
            if call.cache != "miss":
                call.cache = "miss"
                call.reason = self.capabilities.window_reason

    def _must_pin(self, asks: Conversation, scope: Scope) -> bool:
        """With only its RAM cache the server's own choice reuses more, so pin only for a reason."""
        if scope not in self._scopes and len(self._scopes) < 2:
            self._scopes.add(scope)
            if len(self._scopes) == 2 and self._has_guessed:
                for slot in self.slots:
                    slot.record, slot.dirty = None, True
        asked = asks.session is not None or asks.slot is not None
        tagged = any(slot.tags for slot in self.slots)
        is_ours = self.mover is not None or not self._has_ram_cache
        return is_ours or asked or tagged or len(self._scopes) > 1

    # Keeping the records true

    def _note_contents(self, call: Call, grant: Grant, outcome: Outcome) -> None:
        slot, before = grant.placement.slot, grant.placement.slot.record
        is_a_guess = not grant.pinned and len(self._scopes) > 1
        record = None if is_a_guess else grant.record_after(outcome, self.capabilities.context)
        for changed in (slot, *grant.placement.borrowed):
            changed.record, changed.saved, changed.dirty, changed.used = None, False, True, True
            changed.lora = grant.want.scope.lora if outcome.usage and changed is slot else None
        slot.record, slot.dirty, slot.used_at = record, record is None, time.monotonic()
        if record is not before:
            needed = self.mover and self.mover.may_rewind and call.conversation
            self._requests[slot] = needed.source if needed else None
        if (
            self.capabilities.pool
            and sum(other.tokens for other in self.slots) > self.capabilities.pool
        ):
            for other in self.slots:  # the reply outgrew its room, and the server made more
                if other.saved and not other.busy:
                    other.record, other.dirty = None, True

    def _free(self, slots: list[Slot]) -> None:
        for slot in slots:
            slot.busy, slot.reserved = False, 0
        self._lingering.difference_update(slots)
        self._wake.set()

    def _forget_slots(self, slots: list[Slot]) -> None:
        for slot in slots:
            slot.record, slot.dirty, self._requests[slot] = None, True, None
        self._forgotten.update(slots)

    async def _linger(self, held: list[Slot], pinned: bool) -> None:
        """The server may go on generating for a client that has left. Wait until it stops."""
        pauses = iter(LINGER_CHECKS)
        with self._events.containing_faults("watching a slot"), contextlib.suppress(EngineError):
            while True:
                await anyio.sleep(next(pauses, SLOW_LINGER_CHECK))
                busy = await self._server.busy()
                if (
                    busy.isdisjoint(s.id for s in held)
                    if pinned
                    else len(busy) <= len(self._grants)
                ):
                    break
        self._free(held)

    async def _save(self, slot: Slot) -> None:
        mover, record = self.mover, slot.record
        if mover and record and self.can_save and not (slot.saved and mover.holds(record)):
            with self._events.containing_faults("saving a slot"):
                await mover.save(slot, self._requests.get(slot))

    async def _tidy(self) -> None:
        for slot in [slot for slot in self._forgotten if not slot.busy]:
            self._forgotten.remove(slot)
            # Its RAM cache would take a copy, and there may be no `erase` without snapshots.
            if slot.record is None and not self._has_ram_cache:
                with contextlib.suppress(EngineError):
                    slot.lora = None
                    await self._server.reset(slot.id, self.capabilities.default_lora)
                    slot.lora = self.capabilities.default_lora
        if not (self.mover and self.can_save):
            return
        sleeps_after, quiet_for = self.capabilities.sleeps_after, time.monotonic() - self._active_at
        if sleeps_after and quiet_for > sleeps_after * 0.75 and not self._grants:
            for slot in self.slots:  # it may have gone to sleep, which empties them
                if slot.saved:
                    slot.record, slot.saved, slot.dirty, slot.lora = None, False, True, None
        for slot in self.slots:
            if slot.dirty and not slot.busy:
                await self.mover.erase(slot)

    def _time_until_it_may_sleep(self) -> float:
        sleeps_after = self.capabilities.sleeps_after
        if not sleeps_after or not self.can_save or self._active_at <= self._saved_for_sleep:
            return math.inf
        return min(sleeps_after / 4, 5)
