"""The slots of one running server: events in, actions out, no I/O and no clock of its own.

Each event comes with the time, and with what the snapshot store holds then.

Invariants, which the property test checks after every event:

1. One piece of `Work` is under way at a time, so a request never sees a cache that is half moved.
2. A slot has one request at a time, and nothing else is done to it meanwhile.
3. A request may reuse only what its own scope has left in the slot.
4. Requests that may use the same slots get them in the order of their admission.
"""

import math
from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import replace

from swapper.cache.conversations import Outcome
from swapper.cache.records import Scope
from swapper.cache.slots import messages as m
from swapper.cache.slots.ahead import Piece, Planner, outdated_twins, slot_for_return
from swapper.cache.slots.checkpoint_notes import with_checkpoints
from swapper.cache.slots.grants import Grant
from swapper.cache.slots.placement import Blocked, NeedsCount, Placement, Placer, allowed_slots
from swapper.cache.slots.state import Reservation, Slot, SlotRequest, Wait
from swapper.cache.slots.stock import Stock
from swapper.cache.slots.transfers import Transfers
from swapper.cache.stats import CacheStats
from swapper.engines.capabilities import Capabilities

# Each look at the slots resets the timer by which llama-server notices that a client has left, so
# after a few quick looks they must be over a second apart.
POLL_PAUSES = (0.01, 0.03, 0.06, 0.1, 1.25)


class ServerGone(Exception):
    """The server ended before the request began, so the request queues again."""


class SentBack(Exception):
    """The model's turn has closed before the request began, so the request queues again."""


class SlotScheduler:
    def __init__(self, limits: Capabilities, stats: CacheStats) -> None:
        self._limits = limits
        self._stats = stats
        self.transfers = Transfers(limits, stats)
        # A slot that has never run anything has no scales, which counts as different from any.
        lora = None if limits.default_lora else ()
        self.slots = [Slot(number, lora=lora) for number in range(limits.slots)]
        self.waiting: dict[int, SlotRequest] = {}  # with the one whose slot is being prepared
        self.lingering: dict[int, tuple[Grant, int]] = {}  # with the polls so far
        self._running: dict[int, Grant] = {}
        # A queue for each choice of slots, so that one tag's backlog doesn't hold up another's.
        self._queues: defaultdict[object, list[SlotRequest]] = defaultdict(list)
        self._preparing: Grant | None = None
        self._counting: SlotRequest | None = None
        self._asked: deque[m.Asked] = deque()
        self._answer: m.Answer | None = None  # due when the steps are done
        self._forgotten: set[Slot] = set()  # to be overwritten as soon as they are free
        self._scopes: set[Scope] = set()
        self._has_guessed = False  # which slot an unpinned request took
        self._closed: Exception | None = None
        self._is_working = False
        self._is_draining = False
        self._is_tidy_due = False
        self._is_save_due = False
        self._active_at = math.inf
        self._is_saved_for_sleep = True
        self._idle_at = math.inf  # when its slots will be saved ahead of a swap
        self._unsaved: list[Slot] = []  # of those, the ones that are still to do
        self._is_saving_ahead = False
        self.has_rival = False
        self.is_pool_full = False  # then all wait behind the request that lacks room

    def handle(self, event: m.Event, now: float, stock: Stock | None) -> list[m.Action]:
        """`stock` is None for a server without snapshots."""
        self.transfers.stock = stock
        actions = list(self._apply(event, now))
        while not self._is_working and (more := self._next(now)) is not None:
            actions += more
            self._is_working = any(isinstance(action, m.Work) for action in more)
            self._is_saving_ahead = any(isinstance(a, m.Save) and a.is_ahead for a in more)
        return actions

    @property
    def may_overflow(self) -> bool:
        """Whether the running replies would, if each went on to its limit."""
        most = [slot.reserved.most for slot in self.slots if slot.busy]
        return len(most) > 1 and sum(most) > (self._limits.pool or math.inf)

    def next_deadline(self) -> float:
        """When TimePassed is next due."""
        return min(self._idle_at, self._sleepy_at())

    def _sleepy_at(self) -> float:
        """When the slots must be saved, which is well before the server goes to sleep."""
        sleeps_after = self._limits.sleeps_after
        if self._is_saved_for_sleep or not sleeps_after:
            return math.inf
        return self._active_at + min(sleeps_after / 4, 5)

    # Events

    def _apply(self, event: m.Event, now: float) -> Iterator[m.Action]:
        if isinstance(event, m.Arrived | m.Left | m.Polled | m.Retagged | m.DrainChanged):
            self._is_tidy_due = True
            self._is_save_due = True
        match event:
            case m.Arrived(request) if self._closed and self._is_turned_away(request):
                yield m.Refused(request.number, self._closed)
            case m.Arrived(request):
                self._stop_saving_ahead()
                if self._is_stepping_ahead:
                    request.waits_for = Wait.WORK_AHEAD
                self.waiting[request.number] = request
                insort(self._queue_of(request), request, key=_place)
            case m.Left(number, outcome, is_forgotten) if grant := self._running.pop(number, None):
                grant.is_forgotten |= is_forgotten
                yield from self._release(grant, outcome, now)
            case m.Left(number):
                self._drop(number)
            case m.ToolCallSent(number) if grant := self._running.get(number):
                slot = grant.placement.slot
                slot.reserved = replace(slot.reserved, survives_overflow=False)
            case m.Polled(number, busy, tokens):
                grant, polls = self.lingering.pop(number)
                if grant.pinned and tokens:
                    grant.placement.slot.note_count(tokens.get(grant.placement.slot.id))
                yield from self._keep_polling(grant, polls, busy)
            case m.Retagged(tags):
                for slot, given in zip(self.slots, tags, strict=True):
                    slot.tags = given
            case m.DrainChanged(is_draining):
                self._is_draining = is_draining
            case m.RecallAsked() if self._running:  # or its turn would have served nobody
                queued = [request for queue in self._queues.values() for request in queue]
                for request in (request for request in queued if not request.alone):
                    self._drop(request.number)
                    yield m.Refused(request.number, SentBack())
            case m.RivalsChanged(has_rival):
                self.has_rival = has_rival
            case m.SaveAsked() | m.AheadAsked() | m.ForgetAsked():
                self._asked.append(event)
            case m.RestoreAsked(snapshot) if not self._is_working and self.may_work_ahead(now):
                if empty := slot_for_return(snapshot.record, self.slots, self._limits):
                    self._scopes.add(snapshot.record.scope)
                    self.transfers.restore_ahead(empty, snapshot)
            case m.TimePassed() if now >= self._idle_at:
                self._idle_at = math.inf
                # On the disk, saving ahead would write every turn of a conversation.
                if self.has_rival and self.transfers.can_write and self.transfers.fits_in_ram(0):
                    self._unsaved = sorted(self.slots, key=lambda slot: slot.used_at)
            case m.TimePassed() if now >= self._sleepy_at():
                self._active_at = now
                self._is_saved_for_sleep = True
                self._asked.append(m.SaveAsked())
            case m.Closed(error) if not self._is_gone:
                self._closed = error
                self._is_working &= not self._is_gone
                for request in list(filter(self._is_turned_away, self.waiting.values())):
                    self._drop(request.number)
                    yield m.Refused(request.number, error)
            case m.Finished() if self._is_working:
                counted = self._counting
                self._counting = None
                self._is_working = False
                self._is_saving_ahead = False
                if counted:
                    counted.exact_tokens = event.count or counted.asks.prompt.most_tokens
                else:
                    self.transfers.finish(event)

    def _stop_saving_ahead(self) -> None:
        if self._is_saving_ahead:
            self._stats.note_delay()
        self._idle_at = math.inf
        self._unsaved = []
        self._is_saving_ahead = False

    @property
    def _is_stepping_ahead(self) -> bool:
        return self._answer is not None and isinstance(self._answer.asked, m.AheadAsked)

    @property
    def _is_gone(self) -> bool:
        return isinstance(self._closed, ServerGone)

    def _is_turned_away(self, request: SlotRequest) -> bool:
        """A request that goes on after an overflow is a running reply, which nothing may cut."""
        return self._is_gone or not request.alone

    def _queue_of(self, request: SlotRequest) -> list[SlotRequest]:
        asks = request.asks
        return self._queues[asks.tag, None if asks.slot is None else asks.slot % len(self.slots)]

    def _drop(self, number: int) -> None:
        if request := self.waiting.pop(number, None):
            if self._preparing and self._preparing.request is request:
                self._preparing.has_left = True
            else:
                queue = self._queue_of(request)
                del queue[bisect_left(queue, _place(request), key=_place)]

    # What comes next

    def _next(self, now: float) -> list[m.Action] | None:
        """Begin the most urgent thing. Returns None when there is nothing to do."""
        if self._is_gone:
            self.transfers.steps.clear()
        if self.transfers.steps:
            return [action] if (action := self.transfers.begin_next()) else []
        if grant := self._preparing:
            self._preparing = None
            return self._hand_over(grant, now)
        if answer := self._answer:
            for request in self.waiting.values() if self._is_stepping_ahead else ():
                request.waits_for = Wait.FREE_SLOT
            self._answer = None
            return [answer]
        if self._asked:
            self._answer = self._take_up(self._asked.popleft(), now)
        elif self._is_tidy_due:
            self._tidy(now)
        elif (actions := self._serve_oldest(now)) is not None:
            return actions
        elif self._is_save_due and self._is_draining and self._running and not self.waiting:
            self._is_save_due = False  # so that only the last replies are left to save
            self._save_idle(None)
        elif self._unsaved:  # one at a time, so that a request waits for one at most
            self.transfers.add("write ahead", [self._unsaved.pop()])
        else:
            self.transfers.let_go()
            return None
        return []

    def _take_up(self, asked: m.Asked, now: float) -> m.Answer:
        if isinstance(asked, m.AheadAsked):
            return m.Answer(asked, self._step_ahead(asked, now))
        if isinstance(asked, m.SaveAsked):
            self._save_idle(asked.slots)
            return m.Answer(asked, set())
        slots = [s for s in self.slots if s.record and asked.to_forget.covers_record(s.record)]
        found = {slot.record.conversation for slot in slots if slot.record}
        in_ram = (kept.record for kept in self.transfers.in_ram)
        found |= {record.conversation for record in in_ram if asked.to_forget.covers_record(record)}
        for grant in self._running.values():  # their replies go on, and are not kept
            owner = grant.request.scope.owner
            session = grant.request.asks.session
            if asked.to_forget.covers(owner, grant.conversation, session, grant.begun_at):
                grant.is_forgotten = True
                found.add(grant.conversation)
        self._forget(slots)
        self.transfers.forget(asked.to_forget)
        if slots and not self._closed:  # a request would hold up the server's exit
            self._tidy(now)
        return m.Answer(asked, found)

    def _step_ahead(self, asked: m.AheadAsked, now: float) -> set[str]:
        forecast = asked.forecast
        transfers = self.transfers
        if not self.may_work_ahead(now):
            return set()
        planner = Planner(
            forecast=forecast,
            slots=self.slots,
            limits=self._limits,
            copies=transfers.copies_of(forecast),
            may_work_in_place=transfers.can_save_ahead,
            fits_in_ram=transfers.can_write and transfers.fits_in_ram(len(forecast.tokens)),
        )
        step = planner.next_step(asked.size)
        if step is None:
            return set()
        self._scopes.add(forecast.scope)
        transfers.take_step_ahead(step)
        is_last = isinstance(step, Piece) and len(step.tokens) == len(forecast.tokens)
        if is_last and self.has_rival and transfers.can_save_ahead:
            self._unsaved.append(step.slot)
        return {forecast.conversation}

    def may_work_ahead(self, now: float) -> bool:
        """Whether all slots are idle, and the server is neither leaving nor about to sleep."""
        sleeps_after = self._limits.sleeps_after or math.inf
        is_awake = now - self._active_at < sleeps_after / 2
        is_wanted = self.waiting or any(slot.busy for slot in self.slots)
        return is_awake and not (is_wanted or self._closed or self._is_draining)

    def _save_idle(self, among: Collection[int] | None) -> None:
        """Save the idle slots with these ids, or with None all of them."""
        idle = [slot for slot in self._untouched_slots() if slot.record]
        if among is not None:
            idle = [slot for slot in idle if slot.id in among]
        self.transfers.add("save", sorted(idle, key=lambda slot: slot.used_at))

    def _untouched_slots(self) -> list[Slot]:
        """The slots in which the server is sure not to be at work."""
        return [] if self._is_lent else [slot for slot in self.slots if not slot.busy]

    def _forget(self, slots: list[Slot]) -> None:
        for slot in slots:
            slot.contents = "unknown"
        self._forgotten.update(slots)

    def _tidy(self, now: float) -> None:
        self._is_tidy_due = False
        idle = self._untouched_slots()
        # Its RAM cache would take a copy, and there may be no `erase` without snapshots.
        if not self._limits.has_ram_cache:
            self.transfers.add("reset", (s for s in idle if s in self._forgotten and not s.record))
        self._forgotten.difference_update(idle)
        if self.transfers.is_on:
            sleeps_after = self._limits.sleeps_after or math.inf
            if now - self._active_at > sleeps_after * 0.75 and not self._running:
                for slot in self.slots:  # it may have gone to sleep, which empties them
                    if slot.is_saved:
                        slot.contents = "unknown"
                        slot.lora = None
            self.transfers.add("erase", (slot for slot in idle if slot.contents == "unknown"))

    # Placing

    def _serve_oldest(self, now: float) -> list[m.Action] | None:
        """Find a slot for the oldest request that can have one. None if none can."""
        self.is_pool_full = False
        for queue in sorted(filter(None, self._queues.values()), key=lambda q: _place(q[0])):
            request = queue[0]
            try:
                request.allowed = allowed_slots(self.slots, request.asks)
                plan = self._place(request)
            except Exception as error:  # it costs this request, and not those behind it
                self._drop(request.number)
                return [m.Refused(request.number, error)]
            if isinstance(plan, NeedsCount):
                self._counting = request
                return [m.Count(request.asks)]
            if isinstance(plan, Placement):
                pinned = self._must_pin(request)
                uses_ram_cache = self._uses_ram_cache(request)
                queue.pop(0)
                if request.asks.takes_any_slot:
                    self._lend(Grant(request, plan, pinned=False, placed_at=now))
                else:
                    self._prepare(Grant(request, plan, pinned, now, uses_ram_cache))
                return []
            request.waits_for = plan.reason
            if plan.by_pool:
                self.is_pool_full = True
                break
        return None

    def _place(self, request: SlotRequest) -> Placement | Blocked | NeedsCount:
        transfers = self.transfers
        limits = self._limits
        if transfers.is_on and transfers.rewind_limit != limits.rewind_limit:
            limits = replace(limits, rewind_limit=transfers.rewind_limit)
        found = transfers.candidates(request.scope, request.asks.prompt.text)
        can_save = transfers.can_write or bool(found)  # a read-only disk still restores
        left = ((g, polls) for g, polls in self.lingering.values() if polls <= len(POLL_PAUSES))
        stopping = [(grant.placement.slot, POLL_PAUSES[polls - 1]) for grant, polls in left]
        placer = Placer(request, self.slots, limits, self._stats, can_save, stopping)
        if self._uses_ram_cache(request):
            return placer.place([*found, *transfers.in_ram])
        return placer.place(found)

    def _uses_ram_cache(self, request: SlotRequest) -> bool:
        """The server's RAM cache serves anybody, so it is used only while there is one scope."""
        is_needed = self._limits.needs_ram_cache and self.transfers.stock is not None
        return is_needed and request.asks.slot is None and self._scopes <= {request.scope}

    def _must_pin(self, request: SlotRequest) -> bool:
        """With only its RAM cache the server's own choice reuses more, so pin only for a reason."""
        if request.scope not in self._scopes and len(self._scopes) < 2:
            self._scopes.add(request.scope)
            if len(self._scopes) == 2 and self._has_guessed:
                for slot in self.slots:
                    slot.contents = "unknown"
        asked = request.asks.session is not None or request.asks.slot is not None
        tagged = any(slot.tags for slot in self.slots)
        is_ours = self.transfers.stock is not None or not self._limits.has_ram_cache
        return is_ours or asked or tagged or len(self._scopes) > 1

    def _prepare(self, grant: Grant) -> None:
        for slot in grant.held:
            slot.busy = True
        grant.placement.slot.reserved = grant.placement.reserved
        grant.request.waits_for = Wait.PREPARING
        self._preparing = grant
        self._has_guessed = self._has_guessed or not grant.pinned
        self.transfers.prepare(grant)

    def _lend(self, grant: Grant) -> None:
        """Prepare for a request that takes any slot, so that it finds no other scope's cache."""
        scope = grant.request.scope
        if not self._is_lent:
            self.transfers.add("save", grant.placement.save)
            if len(self._scopes) > 1:
                self.transfers.wipe(s for s in self.slots if s.may_hold_other_than(scope))
        grant.placement.slot.busy = True
        grant.placement.slot.lent_to = scope
        grant.request.waits_for = Wait.PREPARING
        self._preparing = grant

    @property
    def _is_lent(self) -> bool:
        """Whether the server may be at work in any slot, so that none may be touched."""
        return any(slot.lent_to for slot in self.slots)

    def _hand_over(self, grant: Grant, now: float) -> list[m.Action]:
        if grant.has_left:
            return list(self._release(grant, Outcome(), now))
        grant.begin(self.transfers.miss, now)
        del self.waiting[grant.request.number]
        self._running[grant.request.number] = grant
        return [m.Granted(grant)]

    # Keeping the records true

    def _release(self, grant: Grant, outcome: Outcome, now: float) -> Iterator[m.Action]:
        self._active_at = now
        self._is_saved_for_sleep = not self.transfers.is_on
        if grant.request.asks.takes_any_slot:
            if outcome.end not in ("refused", "unsent"):
                self._forget(self.slots)
                for slot in self.slots:
                    slot.used = True
                    slot.lora = None
        elif outcome.end == "refused":
            grant.placement.slot.lora = None
        elif outcome.end != "unsent":
            self._note_contents(grant, outcome, now)
        if grant.is_forgotten:
            self._forget(grant.held)
        grant.record_reuse(outcome, self._stats)
        maybe_busy = set(range(len(self.slots))) if outcome.end == "abandoned" else None
        yield from self._keep_polling(grant, 0, maybe_busy)

    def _note_contents(self, grant: Grant, outcome: Outcome, now: float) -> None:
        slot = grant.placement.slot
        limits = self._limits
        may_rewind = limits.rewind_limit is not None or limits.file_sizes is not None
        contents = grant.contents_after(outcome, limits.context, keep_request=may_rewind)
        if limits.goes_back_by_checkpoints and not may_rewind:
            contents = with_checkpoints(contents, slot.record, outcome.usage)
        self._forget(outdated_twins(slot, grant.overtakes, self.slots))
        for changed in grant.held:
            changed.contents = "unknown"
            changed.used = True
            changed.lora = None
        slot.used_at = now
        slot.lora = grant.request.scope.lora if outcome.usage else None
        if outcome.usage and not outcome.usage.reused:
            slot.restored = 0
        if grant.pinned or len(self._scopes) == 1:
            slot.contents = contents
        if limits.pool and sum(other.tokens for other in self.slots) > limits.pool:
            for other in self.slots:  # the reply outgrew its room, and the server made more
                if other.is_saved and not other.busy:
                    other.contents = "unknown"

    def _keep_polling(self, grant: Grant, polls: int, busy: set[int] | None) -> Iterator[m.Poll]:
        """Poll until the server has stopped working for the request, and then free its slots."""
        busy = set() if busy is None or self._is_gone else busy
        is_ours_busy = any(slot.id in busy for slot in grant.held)
        is_still_working = is_ours_busy if grant.pinned else len(busy) > len(self._running)
        if is_still_working:
            self.lingering[grant.request.number] = grant, polls + 1
            yield m.Poll(grant.request.number, POLL_PAUSES[min(polls, len(POLL_PAUSES) - 1)])
        else:
            for slot in grant.held:
                slot.busy = False
                slot.reserved = Reservation()
                slot.lent_to = None
            is_idle = not self.waiting and not any(slot.busy for slot in self.slots)
            if is_idle and self.transfers.can_save_ahead:
                self._idle_at = self._active_at + self._stats.idle_before_saving


def _place(request: SlotRequest) -> tuple[int, int]:
    return request.place, request.number
