"""The models, their turns and their waiting requests, as the scheduler sees them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from swapper.scheduling import keeping
from swapper.scheduling import messages as m
from swapper.scheduling.backlog import Backlog
from swapper.scheduling.callers import Caller, Crowd, Ticket
from swapper.scheduling.eviction import Limits, Spec
from swapper.system.devices import Memory, larger

Phase = Literal["starting", "ready", "parking", "parked", "stopping"]
State = Literal["stopped", "starting", "ready", "draining", "parked", "stopping", "failed"]

FREE_FAILURES = 2
MAX_BACKOFF = 30.0


@dataclass
class Turn:
    """One process of the model, from its start or wake until its memory is free, or it wakes."""

    spec: Spec  # as it was started; a reload doesn't change what a process holds
    started_at: float
    phase: Phase = "starting"
    ready_at: float = 0.0
    ended_at: float | None = None  # when it was told to stop or to park
    slots: int | None = None  # as in `Started`
    admitted: set[int] = field(default_factory=set)
    last_ticket: Ticket | None = None  # of the request that has ended last
    claimed_by: str | None = None  # the waiting model that needs it gone
    unload_reason: str | None = None  # set when it must go whoever waits
    has_recalled: bool = False  # since it last accepted requests
    outdated: bool = False
    is_woken: bool = False
    ttl: float | None = None  # as its latest request asked
    is_unasked: bool = False  # preloaded, and no request has come for it yet
    unasked_until: float = math.inf  # when it goes, unless one has come by then
    parked_need: Memory | None = None  # as far as that is known; None if it can't park

    @property
    def leaving(self) -> bool:
        return self.claimed_by is not None or self.unload_reason is not None

    @property
    def idle_limit(self) -> float:
        return (self.spec.ttl or math.inf) if self.ttl is None or self.spec.resident else self.ttl

    @property
    def must_go(self) -> bool:
        return self.phase == "stopping" or self.unload_reason is not None

    @property
    def is_over(self) -> bool:
        return self.phase in ("parking", "parked", "stopping")


@dataclass
class Wait:
    """Requests that wait for the model's next turn."""

    since: float  # the number of the request that began the wait, even if that one has left
    began_at: float
    passed_by: set[str]  # models that have had their one turn ahead of it
    requests: set[int] = field(default_factory=set)  # that the model has yet to accept
    has_backlog: bool = False  # those that it has accepted wait for the next turn too
    assessment: Literal["due", "running", "done"] = "due"
    is_announced: bool = False
    behind: tuple[str, ...] = ()  # who is in its way, for people to read


@dataclass
class ModelState:
    spec: Spec
    turn: Turn | None = None
    backlog: Backlog = field(default_factory=Backlog)
    crowd: Crowd = field(default_factory=Crowd)
    removed: bool = False
    last_used: float = 0.0
    replied_at: float | None = None  # its last reply's end, until the next request comes
    gap: float | None = None  # between the last such pair
    load_seconds: float | None = None
    wake_seconds: float | None = None
    stop_seconds: float = 0.0
    loading_at_last_use: float = 0.0  # what `Schedule.loading` was then
    failures: int = 0  # in a row, with no answer in between
    failed_at: float | None = None

    @property
    def retry_at(self) -> float:
        if self.failed_at is None or self.failures <= FREE_FAILURES:
            return 0.0
        return self.failed_at + min(2.0 ** min(self.failures - FREE_FAILURES - 1, 10), MAX_BACKOFF)

    @property
    def start_seconds(self) -> float | None:
        """What it will take to get ready, or has just taken."""
        is_warm = self.turn and (self.turn.phase == "parked" or self.turn.is_woken)
        return self.wake_seconds if is_warm else self.load_seconds

    @property
    def state(self) -> State:
        if self.turn is None:
            return "stopped" if self.failed_at is None else "failed"
        if self.turn.phase == "parking":
            return "stopping"
        return "draining" if self.turn.phase == "ready" and self.turn.leaving else self.turn.phase


class Schedule:
    def __init__(self, specs: Sequence[Spec], limits: Limits) -> None:
        self.limits = limits
        self.models = {spec.id: ModelState(spec) for spec in specs}
        self.refusing: m.Rejection | None = None  # why nobody is served
        self.dismissed: set[str] = set()  # unloaded for no other model, so not to be preloaded
        # Indexes, so that an event costs the same however many idle models there are.
        self.turns: dict[str, Turn] = {}
        self.waits: dict[str, Wait] = {}
        self.model_of: dict[int, str] = {}
        self.tickets: dict[int, Ticket] = {}
        self.callers: Counter[Caller] = Counter()  # with their open requests
        self.loading = 0.0  # the seconds that all loads have taken
        self._latest = 0.0  # the place in line of the latest request or wait

    @property
    def closing(self) -> bool:
        return self.refusing == "shutting_down"

    def can_start(self, name: str) -> bool:
        turn = self.turns.get(name)
        return turn is None or (turn.phase == "parked" and not turn.must_go)

    def spec_to_start(self, name: str) -> Spec:
        """What a start counts for. A server may keep what it took while it was parked."""
        spec = self.models[name].spec
        turn = self.turns.get(name)
        if turn is None or turn.phase != "parked":
            return spec
        need = spec.need and larger(spec.need, turn.spec.need or {})
        return replace(spec, need=need, address=turn.spec.address)

    def expires_at(self, name: str) -> float:
        """When the model's ttl ends its turn, if no request comes for it."""
        model = self.models[name]
        turn = self.turns[name]
        until = turn.unasked_until if turn.is_unasked else math.inf
        return min(until, model.last_used + turn.idle_limit)

    def serves_backlog(self, name: str) -> bool:
        """Whether the model has accepted requests that are still to begin in this turn."""
        turn = self.turns.get(name)
        wait = self.waits.get(name)
        is_serving = turn and turn.phase == "ready" and not (wait and wait.has_backlog)
        return bool(is_serving and self.models[name].backlog)

    def waits_for_slot(self, request: int) -> bool:
        """Whether its model is there and has accepted it, but has no room for it yet."""
        name = self.model_of.get(request)
        if name is None or not self.serves_backlog(name):
            return False
        return self.models[name].backlog.line_of(request) is not None

    def is_busy(self, turn: Turn) -> bool:
        name = turn.spec.id
        awaited = turn.phase == "starting" and name in self.waits and not turn.outdated
        return bool(turn.admitted) or awaited or self.serves_backlog(name)

    def best_first(self, turns: Iterable[Turn]) -> list[Turn]:
        """In the order in which they are worth keeping."""
        return [self.turns[name] for name in keeping.best_first([*map(self._standing, turns)])]

    def _standing(self, turn: Turn) -> keeping.Standing:
        model = self.models[turn.spec.id]
        busy = self.is_busy(turn)
        if turn.phase in ("stopping", "parking") or turn.is_unasked or (turn.must_go and not busy):
            busyness = 0
        elif not busy:
            busyness = 1
        elif turn.leaving:
            busyness = 2
        else:
            busyness = 3
        since_use = 0.0 if busy else self.loading - model.loading_at_last_use
        return keeping.Standing(
            name=turn.spec.id,
            busyness=busyness,
            evict_cost=turn.spec.evict_cost,
            return_seconds=keeping.return_seconds(model.load_seconds, since_use),
            last_used=model.last_used,
        )

    def note_use(self, name: str, now: float) -> None:
        self.models[name].last_used = now
        self.models[name].loading_at_last_use = self.loading

    def open_request(self, arrived: m.Arrived, now: float) -> None:
        """It waits for the model's next turn, until a turn accepts it."""
        self._latest = max(self._latest, arrived.request)
        since = None if arrived.was_held_back else arrived.request
        self._wait_for(arrived.model, since, now).requests.add(arrived.request)
        self.model_of[arrived.request] = arrived.model
        self.tickets[arrived.request] = arrived.ticket
        self.callers[arrived.ticket.caller] += 1
        self.models[arrived.model].crowd.add(arrived.ticket)

    def close_request(self, request: int, now: float) -> None:
        name = self.model_of.pop(request)
        model = self.models[name]
        ticket = self.tickets.pop(request)
        model.crowd.remove(ticket)
        model.backlog.remove(request, now)
        self.callers[ticket.caller] -= 1
        if not self.callers[ticket.caller]:
            del self.callers[ticket.caller]
        if wait := self.waits.get(name):
            wait.requests.discard(request)
            if not (wait.requests or (wait.has_backlog and model.backlog)):
                del self.waits[name]

    def put_off_backlog(self, name: str, now: float, *, keeps_place: bool = False) -> None:
        """What the model has accepted and not begun waits for its next turn."""
        backlog = self.models[name].backlog
        if backlog:
            wait = self._wait_for(name, None, now)
            wait.has_backlog = True
            if keeps_place:
                wait.since = min(wait.since, *backlog)

    def _wait_for(self, name: str, since: float | None, now: float) -> Wait:
        """With None for `since`, a new one goes to the end of the line."""
        if name not in self.waits:
            if since is None:
                since = self._latest = math.nextafter(self._latest, math.inf)
            awake = {other for other, turn in self.turns.items() if turn.phase != "parked"}
            self.waits[name] = Wait(since, now, passed_by=awake)
        return self.waits[name]

    def waiting_for(self, name: str) -> list[int]:
        """The requests that wait for the model's next turn."""
        wait = self.waits.get(name)
        if wait is None:
            return []
        return sorted([*wait.requests, *(self.models[name].backlog if wait.has_backlog else ())])

    def start(self, name: str, now: float) -> m.Start | m.Wake:
        model = self.models[name]
        is_parked = name in self.turns
        wait = self.waits.get(name)
        turn = Turn(self.spec_to_start(name), now, is_woken=is_parked, is_unasked=wait is None)
        model.turn = self.turns[name] = turn
        model.failed_at = None
        for other in self.waits.values():
            other.passed_by.add(name)
        if wait:
            wait.behind = ()
            self.dismissed.clear()
        return m.Wake(name) if is_parked else m.Start(name)

    def accept(self, name: str) -> None:
        """The model's turn takes on all that wait for it."""
        if wait := self.waits.pop(name, None):
            for request in sorted(wait.requests):
                self.models[name].backlog.add(request, self.tickets[request])

    def admit(self, name: str, now: float) -> Iterator[m.Action]:
        """Begin as many of the accepted requests as the model has free slots for."""
        if self.serves_backlog(name):
            turn = self.turns[name]
            begun = self.models[name].backlog.take(turn.slots, now)
            turn.admitted.update(begun)
            yield from (m.Admit(request, name) for request in begun)

    def reject(self, name: str, why: m.Rejection, now: float) -> Iterator[m.Action]:
        for request in self.waiting_for(name):
            self.close_request(request, now)
            yield m.Reject(request, name, why)
