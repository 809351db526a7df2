"""The models, their turns and their waiting requests, as the scheduler sees them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from swapper.scheduling import messages as m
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
    admitted: set[int] = field(default_factory=set)
    claimed_by: str | None = None  # the waiting model that needs it gone
    unload_reason: str | None = None  # set when it must go whoever waits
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

    since: int  # the number of the request that began the wait, even if that one has left
    began_at: float
    passed_by: set[str]  # models that have had their one turn ahead of it
    requests: set[int] = field(default_factory=set)
    assessment: Literal["due", "running", "done"] = "due"
    is_announced: bool = False
    behind: tuple[str, ...] = ()  # who is in its way, for people to read


@dataclass
class ModelState:
    spec: Spec
    turn: Turn | None = None
    removed: bool = False
    last_used: float = 0.0
    replied_at: float | None = None  # its last reply's end, until the next request comes
    gap: float | None = None  # between the last such pair
    load_seconds: float | None = None
    wake_seconds: float | None = None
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

    def is_busy(self, turn: Turn) -> bool:
        awaited = turn.phase == "starting" and turn.spec.id in self.waits and not turn.outdated
        return bool(turn.admitted) or awaited

    def worth_keeping(self, turn: Turn) -> tuple[int, int, float]:
        """A model's rank: busy before idle, then dear to bring back, then recently used."""
        model = self.models[turn.spec.id]
        busy = self.is_busy(turn)
        if turn.phase in ("stopping", "parking") or turn.is_unasked or (turn.must_go and not busy):
            rank = 0
        elif not busy:
            rank = 1
        elif turn.leaving:
            rank = 2
        else:
            rank = 3
        return rank, _cost_class(model.load_seconds), model.last_used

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

    def admit(self, name: str) -> Iterator[m.Action]:
        if wait := self.waits.pop(name, None):
            self.turns[name].admitted |= wait.requests
            yield from (m.Admit(request, name) for request in sorted(wait.requests))

    def reject(self, name: str, why: m.Rejection) -> Iterator[m.Action]:
        if wait := self.waits.pop(name, None):
            for request in sorted(wait.requests):
                del self.model_of[request]
                yield m.Reject(request, name, why)


def _cost_class(load_seconds: float | None) -> int:
    """Load times are noisy, so they count only in steps of four times, from 8 s on."""
    return int(math.log(max(load_seconds or 0, 2) / 2, 4))
