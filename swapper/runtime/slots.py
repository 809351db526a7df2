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
from anyio.abc import TaskGroup

from swapper.backends.llama import Fields, LlamaError, LlamaServer
from swapper.backends.probe import Profile
from swapper.config.types import Model
from swapper.runtime.calls import Call, Conversation, Outcome
from swapper.runtime.errors import Refusal
from swapper.runtime.grants import Grant
from swapper.runtime.history import History
from swapper.runtime.keeper import Keeper
from swapper.runtime.tags import lora_for, no_slot_with, tags_of_slot
from swapper.runtime.verdict import judge
from swapper.sessions.placement import (
    Blocked,
    NeedsCount,
    Placement,
    Slot,
    Want,
    allowed_slots,
    place,
)
from swapper.sessions.records import Record, Scope, Snapshot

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
        server: LlamaServer,
        profile: Profile,
        keeper: Keeper | None,
        history: History,
        tasks: TaskGroup,
    ) -> None:
        self.model, self.profile, self.keeper = model, profile, keeper
        self._server, self._history, self._tasks = server, history, tasks
        # A slot that has never run anything has no scales, which counts as different from any.
        lora = None if profile.default_lora else ()
        self.slots = [Slot(index, lora=lora) for index in range(profile.slots)]
        # A queue for each choice of slots, so that one tag's backlog doesn't hold up another's.
        self._queues: defaultdict[tuple[str | None, int | None], list[_Waiter]] = defaultdict(list)
        self._grants: set[Grant] = set()
        self._requests: dict[Slot, Fields | None] = {}  # what filled each slot
        self._lingering: set[Slot] = set()
        self._forgotten: set[str] = set()
        self._scopes: set[Scope] = set()
        self._wake = anyio.Event()
        self._turn = anyio.Lock(fast_acquire=True)
        self._draining = False
        self._closed: Exception | None = None
        self._active_at = self._saved_for_sleep = time.monotonic()
        self.retag()

    @property
    def can_save(self) -> bool:
        return self.keeper is not None and not self._history.payoff.never_helps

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

    async def read_default_lora(self) -> None:
        """A client may have changed the server's scales, which every request must then repeat."""
        with contextlib.suppress(LlamaError):
            self.profile = replace(self.profile, default_lora=await self._server.default_lora())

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
        self._grants.remove(grant)
        self._active_at = time.monotonic()
        if outcome.end == "refused":
            slot.lora = None
        elif outcome.end != "unsent":
            self._note_contents(call, grant, outcome)
        if outcome.usage:
            could_save = self.can_save
            judge(call, grant.placement, grant.pinned, outcome.usage, self._history.payoff)
            if self.keeper and could_save and not self.can_save:
                self.keeper.announce_giving_up()
        held = [slot, *placement.borrowed]
        if outcome.end == "abandoned" and not isinstance(self._closed, ServerGone):
            self._lingering.update(held)
            self._tasks.start_soon(self._linger, held, grant.pinned)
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

    def forget(self, is_meant: Callable[[Record], bool]) -> None:
        for slot in self.slots:
            if slot.record and is_meant(slot.record):
                self._forgotten.add(slot.record.conversation)
        self._drop_forgotten()
        self._wake.set()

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

    async def run(self) -> None:
        try:
            while True:
                with anyio.move_on_after(self._time_until_it_may_sleep()) as waiting:
                    await self._wake.wait()
                if waiting.cancelled_caught:
                    await self.save_idle()
                    self._active_at = self._saved_for_sleep = time.monotonic()
                    continue
                self._wake = anyio.Event()
                async with self._turn:
                    await self._tidy()
                    while await self._serve_next():
                        pass
                if self._draining and self._grants and not any(self._queues.values()):
                    await self.save_idle()  # so that only the last replies are left to save
        finally:
            self.close(ServerGone())

    # Placing

    async def _serve_next(self) -> bool:
        """Give a slot to the oldest request that can have one. False if none can."""
        owed: set[int] = set()  # slots that an older request waits for
        for queue in sorted(filter(None, self._queues.values()), key=lambda q: q[0].call.number):
            waiter = queue[0]
            try:
                want = self._want(waiter, owed)
            except Refusal as refusal:
                queue.pop(0).result = refusal
                waiter.done.set()
                return True
            found = self.keeper.candidates(want.scope, want.prompt.text) if self.keeper else []
            payoff, can_save = self._history.payoff, self.can_save
            snapshots = found if can_save else []
            plan = place(want, self.slots, snapshots, self.profile, payoff, can_save=can_save)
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

    def _want(self, waiter: _Waiter, owed: set[int]) -> Want:
        asks = waiter.asks
        allowed = allowed_slots(self.slots, asks.tag, asks.slot)
        if not allowed:
            raise no_slot_with(asks.tag or "", self.model, self.slots)
        return Want(
            prompt=asks.prompt,
            scope=Scope(waiter.call.owner, lora_for(asks, self.model, self.profile)),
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
        with contextlib.suppress(LlamaError):
            if asks.source is not None and not prompt.media:
                return len(await self._server.tokens(asks.source))
            text = prompt.text.decode(errors="replace")
            return len(await self._server.tokens({"prompt": text})) + prompt.overhead
        return len(prompt.text) + prompt.overhead

    async def _grant(self, waiter: _Waiter, want: Want, plan: Placement) -> None:
        call, slot, began = waiter.call, plan.slot, time.monotonic()
        pinned = self._must_pin(waiter.asks, want.scope)
        for held in (slot, *plan.borrowed):
            held.busy, held.reserved = True, plan.reserved if held is slot else 0
        call.waits_for = "its cache to be put in a slot"
        call.cache, call.reason = plan.cache, plan.reason
        if self.keeper and self.can_save:
            await self._prepare(call, want, plan, self.keeper)
        elif not pinned:
            call.cache, call.reason = None, ""
        call.restore_seconds += time.monotonic() - began
        call.slot = slot.id if pinned else None

        grant = Grant(plan, want, pinned)
        self._grants.add(grant)
        waiter.result = grant
        if waiter.left or self._closed:
            self.release(call, grant, Outcome())
            waiter.result = self._closed

    async def _prepare(self, call: Call, want: Want, plan: Placement, keeper: Keeper) -> None:
        slot, source = plan.slot, plan.match and plan.match.source
        copy = None
        if isinstance(source, Slot) and source is not slot and source.record:
            copy = await keeper.save(source, None)  # as it is: the match was made with this record
            if self.profile.rewind_limit is not None and self._requests.get(source):
                source.saved = False  # its rewound snapshot is still to be made
        for other in plan.save:
            await self._save(other)
        for other in plan.erase:
            await keeper.erase(other)
        if source is not None and source is not slot:
            snapshot = source if isinstance(source, Snapshot) else copy
            if snapshot and await keeper.restore(slot, snapshot, want.scope.lora):
                self._requests[slot] = None
            else:
                call.cache, call.reason = "miss", "its snapshot was damaged or could not be kept"
        if slot.dirty or (slot.record and slot.record.scope != want.scope):
            await keeper.erase(slot)

    def _must_pin(self, asks: Conversation, scope: Scope) -> bool:
        """Without snapshots the server's own choice reuses more, so pin only for a reason."""
        if scope not in self._scopes and len(self._scopes) < 2:
            self._scopes.add(scope)
            if len(self._scopes) == 2 and not self.can_save:  # the records were only guesses
                for slot in self.slots:
                    slot.record, slot.dirty = None, True
        asked = asks.session is not None or asks.slot is not None
        tagged = any(slot.tags for slot in self.slots)
        return self.can_save or asked or tagged or len(self._scopes) > 1

    # Keeping the records true

    def _note_contents(self, call: Call, grant: Grant, outcome: Outcome) -> None:
        slot, before = grant.placement.slot, grant.placement.slot.record
        is_a_guess = not grant.pinned and len(self._scopes) > 1
        record = None if is_a_guess else grant.record_after(outcome, self.profile.context)
        for changed in (slot, *grant.placement.borrowed):
            changed.record, changed.saved, changed.dirty, changed.used = None, False, True, True
            changed.lora = grant.want.scope.lora if outcome.usage and changed is slot else None
        slot.record, slot.dirty, slot.used_at = record, record is None, time.monotonic()
        if record is not before:
            needed = self.profile.rewind_limit is not None and call.conversation
            self._requests[slot] = needed.source if needed else None
        if self.profile.pool and sum(other.tokens for other in self.slots) > self.profile.pool:
            for other in self.slots:  # the reply outgrew its room, and the server made more
                if other.saved and not other.busy:
                    other.record, other.dirty = None, True

    def _free(self, slots: list[Slot]) -> None:
        for slot in slots:
            slot.busy, slot.reserved = False, 0
        self._lingering.difference_update(slots)
        self._drop_forgotten()
        self._wake.set()

    def _drop_forgotten(self) -> None:
        for slot in self.slots:
            if slot.record and slot.record.conversation in self._forgotten and not slot.busy:
                slot.record, slot.dirty = None, True
        if not any(slot.busy for slot in self.slots):
            self._forgotten.clear()

    async def _linger(self, held: list[Slot], pinned: bool) -> None:
        """The server may go on generating for a client that has left. Wait until it stops."""
        pauses = iter(LINGER_CHECKS)
        with contextlib.suppress(LlamaError):
            while True:
                await anyio.sleep(next(pauses, SLOW_LINGER_CHECK))
                busy = await self._server.busy_slots()
                if (
                    busy.isdisjoint(s.id for s in held)
                    if pinned
                    else len(busy) <= len(self._grants)
                ):
                    break
        self._free(held)

    async def _save(self, slot: Slot) -> None:
        keeper, record = self.keeper, slot.record
        if keeper and record and self.can_save and not (slot.saved and keeper.holds(record)):
            await keeper.save(slot, self._requests.get(slot))

    async def _tidy(self) -> None:
        if not (self.keeper and self.can_save):
            return
        sleeps_after, quiet_for = self.profile.sleeps_after, time.monotonic() - self._active_at
        if sleeps_after and quiet_for > sleeps_after * 0.75 and not self._grants:
            for slot in self.slots:  # it may have gone to sleep, which empties them
                if slot.saved:
                    slot.record, slot.saved, slot.dirty, slot.lora = None, False, True, None
        for slot in self.slots:
            if slot.dirty and not slot.busy:
                await self.keeper.erase(slot)

    def _time_until_it_may_sleep(self) -> float:
        sleeps_after = self.profile.sleeps_after
        if not sleeps_after or not self.can_save or self._active_at <= self._saved_for_sleep:
            return math.inf
        return min(sleeps_after / 4, 5)
