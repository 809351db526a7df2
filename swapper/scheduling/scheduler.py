"""The scheduler: events in, actions out, no I/O and no clock of its own.

Invariants, which the property test checks after every event:

1. Stop is sent only to a model with no admitted request.
2. While a model waits, any other that could be in its way gets at most one turn.
3. A model counts against the budget from Start until Exited.

A turn admits every request at once; they then queue for the model's slots in `cache`. Claims
on victims are worked out afresh after each event, so a claim ends with the wait that made it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from swapper.scheduling import eviction
from swapper.scheduling import messages as m
from swapper.scheduling.eviction import Limits, Spec
from swapper.scheduling.state import ModelState, Turn, Wait
from swapper.system.devices import Memory

Claims = dict[str, str]  # by victim: the model that needs it gone


class Scheduler:
    def __init__(self, specs: Sequence[Spec], limits: Limits) -> None:
        self.limits = limits
        self.models = {spec.id: ModelState(spec) for spec in specs}
        self.closing = False
        # Indexes, so that an event costs the same however many idle models there are.
        self.turns: dict[str, Turn] = {}
        self.waits: dict[str, Wait] = {}
        self._model_of: dict[int, str] = {}

    def handle(self, event: m.Event, now: float) -> list[m.Action]:
        is_routine = self._is_routine(event)
        actions = list(self._apply(event, now))
        if not is_routine:
            actions += self._plan(now)
        actions += self._serve(now)
        return actions

    def next_deadline(self) -> float:
        """When TimePassed is next due."""
        return min((self._idle_until(name) for name in self.turns), default=math.inf)

    def used(self) -> dict[str, int]:
        return eviction.usage(turn.spec for turn in self.turns.values())

    def would_evict(self, name: str, need: Memory | None) -> list[str] | None:
        """Who would have to leave for it now. None if it can never fit."""
        if name in self.turns:
            return []
        victims = self._victims(replace(self.models[name].spec, need=need), [], {})
        return None if victims is None else [victim.id for victim in victims]

    # Events

    def _is_routine(self, event: m.Event) -> bool:
        """Whether it only lengthens or shortens a line, which changes no plan."""
        if isinstance(event, m.Arrived):
            turn = self.turns.get(event.model)
            is_serving = turn and turn.phase == "ready" and turn.admitted and not turn.leaving
            return bool(is_serving) or event.model in self.waits
        if isinstance(event, m.Left) and (name := self._model_of.get(event.request)) is not None:
            turn, wait = self.turns.get(name), self.waits.get(name)
            lines = (turn.admitted if turn else (), wait.requests if wait else ())
            return any(event.request in line and len(line) > 1 for line in lines)
        return False

    def _apply(self, event: m.Event, now: float) -> Iterator[m.Action]:
        match event:
            case m.Arrived(request, name):
                yield from self._arrive(request, name, now)
            case m.Left(request, answered):
                self._leave(request, answered, now)
            case m.Assessed(name, need, budget, load_seconds):
                self.limits = replace(self.limits, budget=budget)
                self.models[name].spec = replace(self.models[name].spec, need=need)
                self.models[name].load_seconds = self.models[name].load_seconds or load_seconds
                if name in self.waits and self.waits[name].assessment == "running":
                    self.waits[name].assessment = "done"
            case m.Measured(name, need, budget):
                self.limits = replace(self.limits, budget=budget)
                self.turns[name].spec = replace(self.turns[name].spec, need=need)
            case m.Started(name, download_seconds) if self.turns[name].phase == "starting":
                turn = self.turns[name]
                turn.phase, turn.ready_at = "ready", now
                self.models[name].load_seconds = now - turn.started_at - download_seconds
                self.models[name].last_used = now
                if not turn.outdated:
                    yield from self._admit(name)  # whoever came during the load, claimed or not
            case m.Broke(name):
                self.turns[name].phase = "stopping"
            case m.Exited(name, failed):
                yield from self._exit(name, failed, now)
            case m.UnloadAsked(name, reason, outdated):
                if name in self.turns:
                    self.turns[name].unload_reason = reason
                    self.turns[name].outdated |= outdated
                if outdated and name in self.waits:
                    self.waits[name].assessment = "due"
            case m.Reconfigured(specs, limits, outdated):
                for name in outdated & self.turns.keys():
                    self.turns[name].unload_reason = "its config changed"
                    self.turns[name].outdated = True
                yield from self._reconfigure(specs, limits)
            case m.ShutdownBegan():
                self.closing = True
                for name in list(self.waits):
                    yield from self._reject(name, "shutting_down")
                for turn in self.turns.values():
                    turn.unload_reason = "swapper is shutting down"

    def _arrive(self, request: int, name: str, now: float) -> Iterator[m.Action]:
        model = self.models[name]
        if self.closing or model.removed:
            yield m.Reject(request, name, "shutting_down" if self.closing else "removed")
            return
        if now < model.retry_at:
            yield m.Reject(request, name, "failed")
            return
        if model.replied_at is not None:
            model.gap, model.replied_at = now - model.replied_at, None
        if name not in self.waits:
            self.waits[name] = Wait(request, now, passed_by=set(self.turns))
        self.waits[name].requests.add(request)
        self._model_of[request] = name

    def _leave(self, request: int, answered: bool, now: float) -> None:
        if (name := self._model_of.pop(request, None)) is None:
            return
        model = self.models[name]
        if answered:
            model.failures = 0
        if (turn := self.turns.get(name)) and request in turn.admitted:
            turn.admitted.remove(request)
            model.last_used = model.replied_at = now
        elif wait := self.waits.get(name):
            wait.requests.discard(request)
            if not wait.requests:
                del self.waits[name]

    def _exit(self, name: str, failed: bool, now: float) -> Iterator[m.Action]:
        model, turn = self.models[name], self.turns.pop(name)
        model.turn = None
        if failed:
            model.failures += 1
            model.failed_at = now
            # Requests that came after a crash have not had their try, unless it keeps crashing.
            if not turn.ready_at or now < model.retry_at:
                yield from self._reject(name, "failed")
        if wait := self.waits.get(name):
            wait.assessment = "due"

    def _reconfigure(self, specs: Sequence[Spec], limits: Limits) -> Iterator[m.Action]:
        self.limits = limits
        current = {spec.id: spec for spec in specs}
        for name, spec in current.items():
            model = self.models.setdefault(name, ModelState(spec))
            model.spec, model.removed, model.failures = spec, False, 0
            if turn := self.turns.get(name):
                turn.spec = replace(spec, need=turn.spec.need, address=turn.spec.address)
        for name in self.models.keys() - current.keys():
            self.models[name].removed = True
            yield from self._reject(name, "removed")
            if name in self.turns:
                self.turns[name].unload_reason = "it was removed from the config"
        for wait in self.waits.values():
            wait.assessment = "due"

    def _admit(self, name: str) -> Iterator[m.Action]:
        if wait := self.waits.pop(name, None):
            self.turns[name].admitted |= wait.requests
            yield from (m.Admit(request, name) for request in sorted(wait.requests))

    def _reject(self, name: str, why: m.Rejection) -> Iterator[m.Action]:
        if wait := self.waits.pop(name, None):
            for request in sorted(wait.requests):
                del self._model_of[request]
                yield m.Reject(request, name, why)

    # Who starts next, and who must leave for it

    def _plan(self, now: float) -> Iterator[m.Action]:
        claims: Claims = {}
        promised: list[Spec] = []  # models further up the line, whose room is spoken for
        line = [name for name in self.waits if name not in self.turns]
        line.sort(key=lambda name: (-self.models[name].spec.priority, self.waits[name].since))
        for name in line:
            if self.waits[name].assessment == "due":
                self.waits[name].assessment = "running"
                yield m.Assess(name)
        assessing = False
        for name in line:
            spec, wait = self.models[name].spec, self.waits[name]
            if wait.assessment != "done":
                assessing = True
                continue
            if self._never_fits(spec):
                yield from self._reject(name, "never_fits")
                continue
            if owed := self._owed_a_turn_before(name):
                wait.behind = owed
                continue
            victims = self._victims(spec, promised, claims)
            if victims is None:
                wait.behind = tuple(other.id for other in promised)
                continue
            claims |= {victim.id: name for victim in victims}
            # It may not take the room that an earlier model's victims have just left.
            if not assessing and not victims and self._fits_now(spec, promised, claims):
                yield self._start(name, now)
            else:
                if not promised and not wait.is_announced:
                    wait.is_announced = True
                    yield m.Prepare(name)
                promised.append(spec)
                leaving = (other for other, t in self.turns.items() if other in claims or t.must_go)
                wait.behind = tuple(v.id for v in victims) or tuple(leaving)
        for name, turn in self.turns.items():
            if name in claims or not assessing:
                turn.claimed_by = claims.get(name)

    def _never_fits(self, spec: Spec) -> bool:
        residents = [t.spec for t in self.turns.values() if t.spec.resident and not t.must_go]
        return not eviction.fits_beside(spec, residents, self.limits)

    def _owed_a_turn_before(self, name: str) -> tuple[str, ...]:
        """The older waiters that this model has already gone ahead of once."""
        passed = [
            self.models[other].spec
            for other, wait in self.waits.items()
            if wait.since < self.waits[name].since and name in wait.passed_by
            if not (turn := self.turns.get(other)) or turn.leaving or turn.must_go
        ]
        if not passed:
            return ()
        everyone = [model.spec for model in self.models.values()]
        contended = eviction.overfull(everyone, self.limits.budget)
        spec = self.models[name].spec
        rivals = (o for o in passed if not eviction.independent(spec, o, self.limits, contended))
        return tuple(rival.id for rival in rivals)

    def _victims(self, spec: Spec, promised: list[Spec], claims: Claims) -> list[Spec] | None:
        unclaimed = [turn for name, turn in self.turns.items() if name not in claims]
        residents = [t.spec for t in unclaimed if t.spec.resident and not t.must_go]
        candidates = [t for t in unclaimed if not t.spec.resident or t.must_go]
        candidates.sort(key=self._worth_keeping, reverse=True)
        leaving = frozenset(t.spec.id for t in candidates if t.leaving or t.must_go)
        specs = [turn.spec for turn in candidates]
        return eviction.choose_victims(spec, promised + residents, specs, self.limits, leaving)

    def _fits_now(self, spec: Spec, promised: list[Spec], claims: Claims) -> bool:
        holding = [turn.spec for turn in self.turns.values()]
        afterwards = [other for other in holding if other.id not in claims] + [spec]
        leaves_room = (eviction.fits_beside(other, afterwards, self.limits) for other in promised)
        return eviction.fits_beside(spec, holding, self.limits) and all(leaves_room)

    def _worth_keeping(self, turn: Turn) -> tuple[int, int, float]:
        """Busy before idle, then dear to bring back, then recently used."""
        model = self.models[turn.spec.id]
        busy = self._busy(turn)
        rank = 0 if turn.phase == "stopping" else 1 if not busy else 2 if turn.leaving else 3
        if turn.unload_reason and not busy:
            rank = 0
        return rank, _cost_class(model.load_seconds), model.last_used

    def _busy(self, turn: Turn) -> bool:
        awaited = turn.phase == "starting" and turn.spec.id in self.waits and not turn.outdated
        return bool(turn.admitted) or awaited

    def _start(self, name: str, now: float) -> m.Start:
        model = self.models[name]
        model.turn = self.turns[name] = Turn(model.spec, started_at=now)
        model.failed_at = None
        for wait in self.waits.values():
            wait.passed_by.add(name)
        self.waits[name].behind = ()
        return m.Start(name)

    # What the running models do

    def _serve(self, now: float) -> Iterator[m.Action]:
        self._shed_overgrowth()
        for name, turn in self.turns.items():
            if turn.phase == "ready" and name in self.waits and self._is_open(turn, now):
                yield from self._admit(name)
                self._send_others_away(turn)
        for name, turn in self.turns.items():
            if turn.phase == "stopping" or self._busy(turn):
                continue
            if (turn.leaving and turn.phase == "starting") or now >= self._idle_until(name):
                turn.phase = "stopping"
                wanted = turn.claimed_by and f'"{turn.claimed_by}" needs its place'
                yield m.Stop(name, turn.unload_reason or wanted or "it was idle for its ttl")

    def _send_others_away(self, turn: Turn) -> None:
        """In llama-swap a request for an exclusive model evicts others even if it is loaded."""
        for other in self.turns.values():
            if other is not turn and eviction.sends_away(turn.spec, other.spec):
                other.unload_reason = f'"{turn.spec.id}" is in an exclusive group'

    def _shed_overgrowth(self) -> None:
        """Models grow after loading. If they have outgrown the budget, an idle one goes."""
        staying = [t for t in self.turns.values() if not t.leaving and not t.must_go]
        for device in eviction.overfull((turn.spec for turn in staying), self.limits.budget):
            on_device = [turn for turn in staying if device in (turn.spec.need or ())]
            idle = [t for t in on_device if not (self._busy(t) or t.spec.resident)]
            if idle and len(on_device) > 1:
                victim = min(idle, key=self._worth_keeping)
                victim.unload_reason = f"the running models outgrew the budget on {device}"
                return

    def _idle_until(self, name: str) -> float:
        turn = self.turns[name]
        model = self.models[name]
        if turn.phase != "ready" or turn.admitted:
            return math.inf
        if not turn.leaving:
            return model.last_used + (turn.spec.ttl or math.inf)
        wait = self.waits.get(turn.claimed_by or "")
        if turn.unload_reason or wait is None or name in self.waits:
            return 0.0
        cost, holding = self._swap_cost(turn), self.limits.holding
        return holding.held_until(turn.ready_at, cost, model.last_used, model.gap, wait.began_at)

    def _is_open(self, turn: Turn, now: float) -> bool:
        if turn.claimed_by is None or turn.unload_reason:
            return not turn.leaving
        return now < self.limits.holding.closes_at(turn.ready_at, self._swap_cost(turn))

    def _swap_cost(self, turn: Turn) -> float:
        """The waiting model's load, or the loaded one's until that is known."""
        waiting = self.models[turn.claimed_by or turn.spec.id]
        return waiting.load_seconds or self.models[turn.spec.id].load_seconds or 0.0


def _cost_class(load_seconds: float | None) -> int:
    """Load times are noisy, so they count only in steps of four times, from 8 s on."""
    return int(math.log(max(load_seconds or 0, 2) / 2, 4))
