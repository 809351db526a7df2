"""The owner of the model scheduler: it feeds it events, and has the models do what it answers.

`dispatch` never waits, so on one event loop it needs neither a lock nor a mailbox. Slow work runs
in tasks of its own and comes back as another event.
"""

import asyncio
import math

import anyio

from swapper.errors import Refusal, paused, shutting_down
from swapper.runtime import explain
from swapper.runtime.calls import LOAD, OpenCalls
from swapper.runtime.models.life import Purpose
from swapper.runtime.models.managed import ManagedModel, Models
from swapper.runtime.models.process import Process
from swapper.runtime.prefetch import Prefetcher
from swapper.runtime.services import Services
from swapper.runtime.specs import limits_of, spec_of
from swapper.scheduling import messages
from swapper.scheduling.eviction import Spec, usage
from swapper.scheduling.scheduler import Scheduler
from swapper.scheduling.state import ModelState

# These change no model's size, nor which models there are.
_ROUTINE = (messages.Arrived, messages.Left, messages.TimePassed)
_CHANGING_RIVALS = (messages.Started, messages.Measured, messages.Reconfigured)


class Turns:
    def __init__(self, services: Services, models: Models, calls: OpenCalls) -> None:
        self._services = services
        self._models = models
        self._calls = calls
        self._prefetcher = Prefetcher(services, models, calls)
        self.scheduler = Scheduler(self._specs(), limits_of(services.config, services.accountant))
        self._admissions: dict[int, asyncio.Future[Process | Refusal]] = {}
        self._shown_states: dict[str, str] = {}  # of the models that have a process
        self._paused_until: float | None = None
        self._alarm = anyio.CancelScope()

    def _specs(self) -> list[Spec]:
        config = self._services.config
        return [spec_of(model.as_run, config, model.need) for model in self._models.configured()]

    # What is running

    def running(self) -> list[ManagedModel]:
        """The models that have a process."""
        return [self._models[name] for name in self.scheduler.turns]

    def processes(self) -> list[Process]:
        return [model.process for model in self.running() if model.process]

    def serving(self, name: str) -> Process | None:
        """The model's process, if it can answer now."""
        turn = self.scheduler.turns.get(name)
        return self._models[name].process if turn and turn.phase == "ready" else None

    # Events

    async def admit(self, arrived: messages.Arrived) -> Process:
        """Wait for the model's turn. Raises Refusal. However it ends, `Left` must be dispatched."""
        admission = asyncio.get_running_loop().create_future()
        self._admissions[arrived.request] = admission
        try:
            self.dispatch(arrived)
            result: Process | Refusal = await admission
            if isinstance(result, Refusal):
                raise result.with_traceback(None)
            return result
        finally:
            del self._admissions[arrived.request]

    def restart(self, name: str, reason: str) -> None:
        """Its running replies finish, and all other requests wait for its next process."""
        self.dispatch(messages.UnloadAsked(name, reason, outdated=True))

    def reconfigure(self, outdated: frozenset[str]) -> None:
        """Unchanged models run on. Outdated ones drain, and their waiters get the new command."""
        for name, turn in self.scheduler.turns.items():
            if name not in outdated and not turn.outdated:
                self._models[name].update_process()
        limits = limits_of(self._services.config, self._services.accountant)
        self.dispatch(messages.Reconfigured(self._specs(), limits, outdated))

    def pause(self, until: float | None) -> None:
        """Refuse all requests and stop every model. `until` is what the refusals say."""
        self._paused_until = until
        self.dispatch(messages.Paused())
        self._turn_away(paused(until, self._services.clock.wall()))

    def shut_down(self) -> None:
        self.dispatch(messages.ShutdownBegan())
        self._prefetcher.stop()
        self._turn_away(shutting_down())

    def _turn_away(self, refusal: Refusal) -> None:
        """Refuse the requests that have their model's turn, and still wait for a slot."""
        for process in self.processes():
            if process.cache:
                process.cache.turn_away(refusal)

    async def assess(self, name: str) -> None:
        if assessed := await self._models[name].assess(self.running()):
            self.dispatch(assessed)

    def dispatch(self, event: messages.Event) -> None:
        now = self._services.clock.now()
        if isinstance(event, messages.Assessed) and event.is_doomed:  # it fails with no process
            self._shown_states.setdefault(event.model, "stopped")
        actions = list(self.scheduler.handle(event, now))
        refusals: dict[str, Refusal] = {}  # by model, as thousands may wait for one
        for action in actions:
            with self._services.events.containing_faults("scheduling"):
                self._perform(action, now, refusals)
        has_changed = self._publish_states()
        has_changed |= any(not isinstance(action, messages.Admit) for action in actions)
        if has_changed or not isinstance(event, _ROUTINE):
            self._tell_of_needs()
        if isinstance(event, _CHANGING_RIVALS):
            self._tell_of_rivals()
        self._set_alarm()

    # Actions

    def _perform(self, action: messages.Action, now: float, refusals: dict[str, Refusal]) -> None:
        match action:
            case messages.Admit(request, name):
                process = self._models[name].process
                assert process
                self._decide(request, process)
            case messages.Reject(request, name, why):
                if name not in refusals:
                    refusals[name] = self._refusal(why, self._models[name], now)
                self._decide(request, refusals[name])
            case messages.Recall(name):
                process = self._models[name].process
                if process and process.cache:
                    process.cache.send_back()
            case messages.Assess(name):
                self._services.jobs.start("sizing a model", self.assess, name)
            case messages.Prepare(name) if self._models[name].process is None:
                self._prefetcher.note_swap_to(name)
            case messages.Start(name):
                self._start(self._models[name])
                self._prefetcher.note_start(name)
            case messages.Stop(name, reason):
                self._models[name].order("stop", reason)
            case messages.Park(name, reason):
                self._models[name].order("park", reason)
            case messages.Wake(name):
                self._models[name].order("serve")

    def _decide(self, request: int, result: Process | Refusal) -> None:
        if not self._admissions[request].cancelled():
            self._admissions[request].set_result(result)

    def _refusal(self, why: messages.Rejection, model: ManagedModel, now: float) -> Refusal:
        if why == "paused":
            return paused(self._paused_until, self._services.clock.wall())
        if why == "never_fits":
            return explain.never_fits(model.as_run, self.scheduler, self._services.accountant)
        return explain.rejection(why, model.name, self.scheduler, model.history.failure, now)

    def _start(self, model: ManagedModel) -> None:
        taken_ports = {process.port for process in self.processes()}
        process = model.start(taken_ports, self._purpose(model.name), self.dispatch)
        self._services.jobs.start("running a model", self._run, model, process)

    def _purpose(self, name: str) -> Purpose:
        if name not in self.scheduler.waits:
            return "preload"
        calls = filter(None, map(self._calls.get, self.scheduler.waiting_for(name)))
        return "load" if all(call.route == LOAD for call in calls) else "request"

    async def _run(self, model: ManagedModel, process: Process) -> None:
        beside = self._evictable_beside(model.name)
        await model.run(process, usage(beside.values()))
        beside |= self._evictable_beside(model.name)
        has_failed = model.conclude(process, usage(beside.values()))
        self.dispatch(messages.Exited(model.name, has_failed))

    def _evictable_beside(self, name: str) -> dict[str, Spec]:
        specs = (turn.spec for turn in self.scheduler.turns.values())
        return {spec.id: spec for spec in specs if spec.id != name and not spec.resident}

    # Telling others of the scheduler's state

    def _publish_states(self) -> bool:
        """Returns whether any model's has changed."""
        has_changed = False
        # Those that have ended come first, so that a swap reads in order.
        for name in dict.fromkeys([*self._shown_states, *self.scheduler.turns]):
            state = self.scheduler.models[name]
            shown = self._shown_states.get(name)
            if state.turn:
                self._shown_states[name] = state.state
            else:
                del self._shown_states[name]
            if state.state != shown:
                self._publish_state(self._models[name], state, was_starting=shown == "starting")
                has_changed = True
        return has_changed

    def _publish_state(self, model: ManagedModel, state: ModelState, *, was_starting: bool) -> None:
        is_woken = state.turn is not None and state.turn.is_woken
        has_loaded = was_starting and state.state in ("ready", "draining") and not is_woken
        if model.process and model.process.cache:
            model.process.cache.note_drain(is_draining=state.state == "draining")
        if has_loaded:
            self._prefetcher.note_load(model.name)
        self._services.events.publish(
            "model",
            model=model.name,
            state=state.state,
            reason=explain.state_reason(state, model.stop_reason),
            load_seconds=state.load_seconds if has_loaded else None,
        )

    def _tell_of_needs(self) -> None:
        now = [turn.spec.need for turn in self.scheduler.turns.values()]
        soon = [spec.need for spec in self.scheduler.expected()]
        self._services.accountant.expect_models(now, soon)

    def _tell_of_rivals(self) -> None:
        for process in self.processes():
            if process.cache:
                process.cache.note_rivals(has_rival=self.scheduler.has_rival(process.model.id))

    # Time

    def _set_alarm(self) -> None:
        due = self.scheduler.next_deadline()
        if due != math.inf:  # the loop's clock is coarser than ours
            due = anyio.current_time() + due - self._services.clock.now() + 0.002
        if due < self._alarm.deadline:
            self._alarm.deadline = due

    async def keep_time(self) -> None:
        while True:
            with self._alarm:
                await anyio.sleep_forever()
            self._alarm = anyio.CancelScope()
            self.dispatch(messages.TimePassed())
