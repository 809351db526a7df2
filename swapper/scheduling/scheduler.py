"""The scheduler: events in, actions out, no I/O and no clock of its own.

Invariants, which the property test checks after every event:

1. Stop and Park are sent only to a model with no admitted request.
2. While a model waits, any other that could be in its way gets at most one turn.
3. A model counts against the budget from Start until Exited, if parked with what it still holds.

A turn accepts requests into the model's backlog, and admits as many of those as the model has
slots. `cache` then chooses the slot.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from swapper.scheduling import eviction, planning, turn_ends
from swapper.scheduling import messages as m
from swapper.scheduling.eviction import Limits, Spec
from swapper.scheduling.state import ModelState, Schedule, Turn
from swapper.system.devices import Memory, larger


class Scheduler(Schedule):
    def handle(self, event: m.Event, now: float) -> list[m.Action]:
        is_routine = self._is_routine(event)
        actions = list(self._apply(event, now))
        if not is_routine:
            actions += planning.plan(self, now)
        actions += self._serve(now)
        return actions

    def next_deadline(self) -> float:
        """When TimePassed is next due."""
        return min((turn_ends.next_change(self, name) for name in self.turns), default=math.inf)

    def should_give_way(self, request: int, now: float) -> bool:
        """Whether a request that is sent on in pieces should wait again before its next one."""
        name = self.model_of[request]
        turn = self.turns.get(name)
        if turn is None or turn.must_go or len(self.callers) < 2:
            return False
        return self.serves_backlog(name) or not turn_ends.is_open(self, turn, now)

    def used(self) -> dict[str, int]:
        return eviction.usage(turn.spec for turn in self.turns.values())

    def would_evict(self, name: str, need: Memory | None) -> list[str] | None:
        """The models that would have to leave for this one now. None if it can never fit."""
        if name in self.turns and self.turns[name].phase != "parked":
            return []
        victims = planning.victims_of(self, replace(self.models[name].spec, need=need), [], {})
        return None if victims is None else [victim.id for victim in victims]

    def would_displace(self, name: str, need: Memory | None) -> list[Spec] | None:
        """As `would_evict`, once those that are leaving have gone and the awaited have come."""
        staying = [t for t in self.turns.values() if not (t.leaving or t.must_go)]
        others = {turn.spec.id: turn.spec for turn in self.best_first(staying)}
        others = others | {other: self.spec_to_start(other) for other in self.waits}
        if name in others and not others[name].is_parked:
            return []
        others.pop(name, None)
        unasked = frozenset(turn.spec.id for turn in staying if turn.is_unasked)
        residents = [spec for spec in others.values() if spec.resident]
        rest = [spec for spec in others.values() if not spec.resident]
        spec = replace(self.models[name].spec, need=need)
        victims = eviction.choose_victims(spec, residents, rest, self.limits, unasked)
        return victims and [victim for victim in victims if victim.id not in unasked]

    def expected(self) -> list[Spec]:
        """The models that will hold memory once the swap that is under way is over."""
        next_up = [n for n, wait in self.waits.items() if wait.is_announced and self.can_start(n)]
        staying = [t.spec for n, t in self.turns.items() if not t.leaving and n not in next_up]
        return [*staying, *map(self.spec_to_start, next_up)]

    def has_rival(self, name: str) -> bool:
        """Whether a request for another model could make this one leave."""
        others = [m.spec for other, m in self.models.items() if other != name and not m.removed]
        spec = self.models[name].spec
        rivals = [other for other in others if not other.resident]
        if spec.resident or not rivals:
            return False
        is_sent_away = any(eviction.sends_away(rival, spec) for rival in rivals)
        return is_sent_away or not eviction.fits_beside(spec, others, self.limits)

    def may_preload(self, name: str) -> bool:
        """Whether the model could start now, unasked, with nobody waiting or leaving for it."""
        is_loading = any(t.phase == "starting" for t in self.turns.values())
        is_free = self._may_start_unasked(name) and not (self.waits or is_loading)
        return is_free and planning.fits_now(self, self.spec_to_start(name), [], {})

    def may_start_ahead(self, name: str) -> bool:
        """Whether the model could start unasked, once idle ones have left."""
        return self.is_idle and self._may_start_unasked(name)

    @property
    def is_idle(self) -> bool:
        """Whether no request is open, and no model is on its way in or out."""
        is_settled = all(
            t.phase in ("ready", "parked") and not t.leaving for t in self.turns.values()
        )
        return is_settled and not (self.model_of or self.refusing)

    def _may_start_unasked(self, name: str) -> bool:
        model = self.models[name]
        is_wanted = not (self.refusing or model.removed or model.failures or name in self.dismissed)
        return is_wanted and self.can_start(name)

    # Events

    def _is_routine(self, event: m.Event) -> bool:
        """Whether the event only lengthens or shortens a line, which changes no plan."""
        if isinstance(event, m.Arrived):
            turn = self.turns.get(event.model)
            is_serving = turn and turn.phase == "ready" and turn.admitted and not turn.leaving
            priority = self.models[event.model].crowd.demand.priority
            is_in_line = event.model in self.waits and event.ticket.caller.priority <= priority
            return bool(is_serving) or is_in_line
        if isinstance(event, m.Left) and event.request in self.model_of:
            name = self.model_of[event.request]
            turn = self.turns.get(name)
            wait = self.waits.get(name)
            lines = (turn.admitted if turn else (), wait.requests if wait else ())
            queued = self.models[name].backlog.line_of(event.request)
            is_one_of_many = queued is not None and len(queued) > 1
            return is_one_of_many or any(event.request in line and len(line) > 1 for line in lines)
        return False

    def _apply(self, event: m.Event, now: float) -> Iterator[m.Action]:
        match event:
            case m.Arrived():
                yield from self._arrive(event, now)
            case m.Left(request, answered, ttl):
                self._leave(request, answered, ttl, now)
            case m.Assessed(name, need, budget, load_seconds, is_doomed):
                self.limits = replace(self.limits, budget=budget)
                self.models[name].spec = replace(self.models[name].spec, need=need)
                self.models[name].load_seconds = self.models[name].load_seconds or load_seconds
                if name in self.waits and self.waits[name].assessment == "running":
                    self.waits[name].assessment = "done"
                    if is_doomed and name not in self.turns:
                        self.models[name].failed_at = now
                        yield from self.reject(name, "failed", now)
            case m.PreloadAsked(name, until) if self.may_preload(name):
                action = self.start(name, now)
                self.turns[name].unasked_until = until
                yield action
            case m.MakeWayAsked(name, victims) if self.may_start_ahead(name):
                for victim in victims:
                    self.turns[victim].unload_reason = f'"{name}" is expected next'
            case m.Measured(name, need, budget) if self.turns[name].phase != "parking":
                self.limits = replace(self.limits, budget=budget)
                spec = self.turns[name].spec
                if spec.resident and larger(spec.need or {}, need) != spec.need:
                    for wait in self.waits.values():  # one may have counted on all that was left
                        wait.assessment = "due"
                self.turns[name].spec = replace(spec, need=need)
            case m.Started(name) if self.turns[name].phase == "starting":
                yield from self._begin_turn(event, now)
            case m.Parked(name, remains, budget) if self.turns[name].phase == "parking":
                self.limits = replace(self.limits, budget=budget)
                turn = self.turns[name]
                self._note_stop(turn, now)
                turn.phase = "parked"
                turn.spec = turn.spec.parked(remains)
                turn.claimed_by = None
                if name in self.waits:
                    self.waits[name].assessment = "due"
            case m.Broke(name):
                self.turns[name].phase = "stopping"
                self.put_off_backlog(name, now, keeps_place=True)
            case m.Exited(name, failed):
                yield from self._exit(name, failed, now)
            case m.UnloadAsked(name, reason, outdated):
                if name in self.turns:
                    self.turns[name].unload_reason = reason
                    self.turns[name].outdated |= outdated
                if not outdated:
                    self.dismissed.add(name)
                if outdated and name in self.waits:
                    self.waits[name].assessment = "due"
            case m.Reconfigured(specs, limits, outdated):
                for name in outdated & self.turns.keys():
                    self.turns[name].unload_reason = "its config changed"
                    self.turns[name].outdated = True
                yield from self._reconfigure(specs, limits, now)
            case m.ShutdownBegan():
                yield from self._refuse_all("shutting_down", "swapper is shutting down", now)
            case m.Paused() if not self.closing:
                yield from self._refuse_all("paused", "swapper is paused", now)
            case m.Resumed() if not self.closing:
                self.refusing = None

    def _refuse_all(self, why: m.Rejection, reason: str, now: float) -> Iterator[m.Action]:
        self.refusing = why
        for name, turn in self.turns.items():
            turn.unload_reason = reason
            self.put_off_backlog(name, now)
        for name in list(self.waits):
            yield from self.reject(name, why, now)

    def _note_stop(self, turn: Turn, now: float) -> None:
        if turn.ended_at is not None:
            self.models[turn.spec.id].stop_seconds = now - turn.ended_at
        turn.ended_at = None

    def _begin_turn(self, event: m.Started, now: float) -> Iterator[m.Action]:
        model = self.models[event.model]
        turn = self.turns[event.model]
        turn.phase = "ready"
        turn.ready_at = now
        turn.parked_need = event.parked_need
        turn.slots = event.slots
        seconds = now - turn.started_at - event.download_seconds
        self.loading += seconds
        self.note_use(event.model, now)
        if turn.is_woken:
            model.wake_seconds = seconds
        else:
            model.load_seconds = seconds
        if not turn.outdated:
            self.accept(event.model)  # whoever came during the load, claimed or not
            yield from self.admit(event.model, now)

    def _arrive(self, event: m.Arrived, now: float) -> Iterator[m.Action]:
        request = event.request
        name = event.model
        model = self.models[name]
        if self.refusing or model.removed:
            yield m.Reject(request, name, self.refusing or "removed")
            return
        if now < model.retry_at:
            yield m.Reject(request, name, "failed")
            return
        if model.replied_at is not None:
            model.gap = now - model.replied_at
            model.replied_at = None
        if model.turn:
            model.turn.is_unasked = False
        self.open_request(event, now)

    def _leave(self, request: int, answered: bool, ttl: float | None, now: float) -> None:
        name = self.model_of.get(request)
        if name is None:
            return
        model = self.models[name]
        if answered:
            model.failures = 0
        turn = self.turns.get(name)
        if turn and request in turn.admitted:
            turn.admitted.remove(request)
            turn.last_ticket = self.tickets[request]
            turn.ttl = ttl
            model.replied_at = now
            self.note_use(name, now)
        self.close_request(request, now)

    def _exit(self, name: str, failed: bool, now: float) -> Iterator[m.Action]:
        model = self.models[name]
        turn = self.turns.pop(name)
        model.turn = None
        self._note_stop(turn, now)
        if turn.phase == "ready":
            self.put_off_backlog(name, now, keeps_place=True)
        if model.removed:
            yield from self.reject(name, "removed", now)
        if failed:
            model.failures += 1
            model.failed_at = now
            # Requests that came after a crash have not had their try, unless it keeps crashing.
            if not turn.ready_at or now < model.retry_at:
                yield from self.reject(name, "failed", now)
        if wait := self.waits.get(name):
            wait.assessment = "due"

    def _reconfigure(self, specs: Sequence[Spec], limits: Limits, now: float) -> Iterator[m.Action]:
        self.limits = limits
        current = {spec.id: spec for spec in specs}
        for name, spec in current.items():
            model = self.models.setdefault(name, ModelState(spec))
            model.spec = spec
            model.removed = False
            model.failures = 0
            if turn := self.turns.get(name):
                turn.spec = replace(spec, need=turn.spec.need, address=turn.spec.address)
                if turn.phase == "parked":
                    turn.spec = turn.spec.parked(turn.spec.need or {})
        for name in self.models.keys() - current.keys():
            self.models[name].removed = True
            yield from self.reject(name, "removed", now)
            if name in self.turns:
                self.turns[name].unload_reason = "it was removed from the config"
        for wait in self.waits.values():
            wait.assessment = "due"

    # What the running models do

    def _serve(self, now: float) -> Iterator[m.Action]:
        self._shed_overgrowth()
        for name, turn in self.turns.items():
            if turn.phase == "ready":
                yield from self._settle_backlog(name, turn, now)
                yield from self.admit(name, now)
        for name, turn in self.turns.items():
            if turn.phase in ("stopping", "parking") or self.is_busy(turn):
                continue
            # A wake is short, and after it the model can park again.
            is_unwanted = turn.must_go if turn.is_woken else turn.leaving
            if (is_unwanted and turn.phase == "starting") or now >= turn_ends.idle_until(
                self, name
            ):
                turn.ended_at = now
                yield self._end_turn(name, turn)

    def _settle_backlog(self, name: str, turn: Turn, now: float) -> Iterator[m.Action]:
        """An open turn accepts all. A closed one finishes its backlog only for a single caller."""
        if turn_ends.is_open(self, turn, now):
            turn.has_recalled = False
            if name in self.waits:
                self.accept(name)
                self._send_others_away(turn)
        elif turn_ends.is_in_others_way(self, name):
            self.put_off_backlog(name, now)
            if turn.admitted and not turn.has_recalled:
                yield m.Recall(name)
            turn.has_recalled = True

    def _end_turn(self, name: str, turn: Turn) -> m.Park | m.Stop:
        wanted = turn.claimed_by and f'"{turn.claimed_by}" needs its place'
        if wanted and turn.phase == "ready" and planning.may_park(self, turn):
            need = larger(turn.spec.need or {}, turn.parked_need or {})
            turn.phase = "parking"
            turn.spec = replace(turn.spec, need=turn.spec.need and need)
            return m.Park(name, wanted)
        if not turn.leaving:
            self.dismissed.add(name)
        turn.phase = "stopping"
        return m.Stop(name, turn.unload_reason or wanted or "it was idle for its ttl")

    def _send_others_away(self, turn: Turn) -> None:
        """In llama-swap a request for an exclusive model evicts others even if it is loaded."""
        for other in self.turns.values():
            if not (other is turn or other.is_over) and eviction.sends_away(turn.spec, other.spec):
                other.unload_reason = f'"{turn.spec.id}" is in an exclusive group'

    def _shed_overgrowth(self) -> None:
        """Models grow after loading, and a reload may shrink a pool. An idle model then goes."""
        settled = (turn for turn in self.turns.values() if turn.phase != "parking")
        staying = [turn for turn in settled if not turn.leaving and not turn.must_go]
        specs = [turn.spec for turn in staying]
        crowds: dict[str, list[Turn]] = {}  # by what they have outgrown
        for device in eviction.overfull(specs, self.limits.budget):
            on_device = [turn for turn in staying if device in (turn.spec.need or ())]
            crowds[f"the budget on {device}"] = on_device
        for pool in eviction.overdrawn(specs, self.limits):
            crowds[f'the pool "{pool}"'] = [t for t in staying if pool in t.spec.capacities]
        for outgrown, crowd in crowds.items():
            idle = [turn for turn in crowd if not (self.is_busy(turn) or turn.spec.resident)]
            if idle and len(crowd) > 1:
                self.best_first(idle)[-1].unload_reason = f"the running models outgrew {outgrown}"
                return
