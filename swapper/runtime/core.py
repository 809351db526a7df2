"""The owner of scheduling state: feeds events to the scheduler and starts what it asks for.

`dispatch` never waits, so on one event loop it needs neither a lock nor a mailbox. Slow work runs
in tasks of its own and comes back as another event.
"""

import asyncio
import math
import socket
import time
from collections import Counter, defaultdict

import anyio
from anyio.abc import TaskGroup
from anyio.to_thread import run_sync

from swapper.cache.slots.messages import DrainChanged
from swapper.cache.snapshots.store import Store
from swapper.config.types import Config, Model
from swapper.engines import engine_for
from swapper.errors import Refusal
from swapper.memory.accountant import Accountant
from swapper.memory.fit_warnings import fit_warnings, order_warnings
from swapper.runtime import explain, snapshot_identity
from swapper.runtime.calls import LOAD, Call
from swapper.runtime.history import History
from swapper.runtime.instance import Instance, Purpose
from swapper.runtime.lifecycle import Lifecycle
from swapper.runtime.model_specs import spec_of
from swapper.runtime.pauses import Pauses
from swapper.runtime.prefetch import Prefetcher
from swapper.runtime.preloading import keep_preloading
from swapper.runtime.services import Services
from swapper.scheduling import messages
from swapper.scheduling.eviction import Limits, Spec, usage
from swapper.scheduling.hold_turns import STRICT, HoldPolicy
from swapper.scheduling.scheduler import Scheduler
from swapper.system.devices import HOST
from swapper.system.process import Watchdog
from swapper.telemetry.activity import Activity
from swapper.telemetry.events import Events
from swapper.telemetry.jobs import Jobs

HOUSEKEEPING_INTERVAL = 2
RAM_INTERVAL = 1


class Core:
    def __init__(self, config: Config, events: Events, tasks: TaskGroup, guard: Watchdog) -> None:
        self.events, self.jobs = events, Jobs(tasks, events)
        self.node = config.cluster.name if config.cluster else socket.gethostname()
        self.store = Store(config, self.jobs, self._ram_for_snapshots)
        guard.watch_folder(self.store.ram.folder.path)
        self.activity = Activity(lambda: self.config.metrics_max_in_memory)
        events.listen(self.activity.record)
        self.accountant = Accountant(config.budget, events.warn)
        self.accountant.snapshot_bytes = lambda: self.store.ram.size
        self.pauses = Pauses(events, self.dispatch)
        parts = self.store, self.accountant, guard, self.jobs
        self.services = Services(config, events, *parts, self.dispatch, self._has_rival)
        self.histories: defaultdict[str, History] = defaultdict(History)
        self.scheduler = Scheduler(*self._for_scheduler())
        self._lifecycle = Lifecycle(self.services, self.scheduler, self.histories)
        self.instances, self.stop_reasons = self._lifecycle.instances, self._lifecycle.stop_reasons
        self._prefetcher = Prefetcher(self.services, lambda: self.scheduler.closing)
        self.calls: dict[int, Call] = {}
        self.open_calls: Counter[str] = Counter()  # by model
        self.has_shut_down = False
        self._admissions: dict[int, asyncio.Future[Instance | Refusal]] = {}
        self._shown_states: dict[str, str] = {}  # of models that have a process
        self._alarm = anyio.CancelScope()

    @property
    def config(self) -> Config:
        return self.services.config

    async def open(self, config_name: str, address: str) -> None:
        models = self.config.models.values()
        with self.events.containing_faults("opening the snapshots"):
            await self.store.open(models, config_name, address)
            self._note_config()
            await self._survey_snapshots()
            await self.store.maintain()
        with self.events.containing_faults("sizing a model"):
            await self.accountant.survey(models)
        for warning in fit_warnings(models, self.accountant):
            self.events.warn(warning)
        for warning in (
            order_warnings(models, self.accountant.devices) if self.config.budget else ()
        ):
            self.events.warn(warning)
        with self.events.containing_faults("maintaining the snapshots"):
            await self.store.maintain_ram()
        await self.pauses.open(config_name)
        preloading = self.services, self.scheduler, self.as_run, self._lifecycle.assess
        self.jobs.keep_running("preloading", keep_preloading, *preloading)
        self.jobs.keep_running("maintaining the snapshots", self._keep_ram)
        self.jobs.keep_running("keeping time", self._keep_time)
        self.jobs.keep_running("housekeeping", self._keep_house)

    def _has_rival(self, name: str) -> bool:
        return self.scheduler.has_rival(name)

    async def _ram_for_snapshots(self) -> int:
        """Beside the models that run now, and beside those that are about to."""
        now, soon = [turn.spec for turn in self.scheduler.turns.values()], self.scheduler.expected()
        if HOST in (self.accountant.budget or ()) and any(s.need is None for s in now + soon):
            return 0  # a model of unknown size runs alone
        needs = (usage(specs).get(HOST, 0) for specs in (now, soon))
        return await self.accountant.ram_for_snapshots(max(needs))

    def serving(self, name: str) -> Instance | None:
        """The model's process, if it can answer now."""
        turn = self.scheduler.turns.get(name)
        return self.instances[name] if turn and turn.phase == "ready" else None

    def as_run(self, name: str) -> Model:
        """The model with the options that were set at run time."""
        return self.histories[name].sizing.applied_to(self.config.models[name])

    def restart(self, name: str, reason: str) -> None:
        """Its running replies finish, and all other requests wait for its next process."""
        self.dispatch(messages.UnloadAsked(name, reason, outdated=True))

    def reconfigure(self, config: Config) -> None:
        """Unchanged models run on. Changed ones drain, and their waiters get the new command."""
        before, self.services.config = self.config, config
        self.accountant.setting = config.budget
        self.store.configure(config)
        launches = {name: model.launch for name, model in config.models.items()}
        outdated = frozenset(n for n, old in before.models.items() if old.launch != launches.get(n))
        for name in outdated:
            self.histories[name] = self.histories[name].after_a_change()
            self.accountant.figures.pop(name, None)
        for name, instance in self.instances.items():
            if name not in outdated and not self.scheduler.turns[name].outdated:
                instance.update(self.as_run(name))
        self.dispatch(messages.Reconfigured(*self._for_scheduler(), outdated))
        self.jobs.start("sizing a model", self.accountant.survey, list(config.models.values()))
        self._note_config()
        self.jobs.start("maintaining the snapshots", self._survey_snapshots)

    def _note_config(self) -> None:
        models = list(map(self.as_run, self.config.models))
        snapshot_identity.note_config(self.store, self.config, models)

    async def _survey_snapshots(self) -> None:
        for model in list(map(self.as_run, self.config.models)):
            history = self.histories[model.id]
            history.doubt = await snapshot_identity.survey(self.store, model)
            history.abilities = await run_sync(engine_for(model).abilities)

    def _for_scheduler(self) -> tuple[list[Spec], Limits]:
        models = map(self.as_run, self.config.models)
        specs = [spec_of(m, self.config, self.accountant.need(m).memory) for m in models]
        holding = HoldPolicy() if self.config.hold_turns else STRICT
        return specs, Limits(self.accountant.budget, self.config.combinations, holding)

    async def admit(self, request: int, name: str) -> Instance:
        """Wait for the model's turn. Raises Refusal. However it ends, `Left` must be sent."""
        admission = self._admissions[request] = asyncio.get_running_loop().create_future()
        try:
            self.pauses.end_if_due()
            self.dispatch(messages.Arrived(request, name))
            result: Instance | Refusal = await admission
            if isinstance(result, Refusal):
                raise result.with_traceback(None)
            return result
        finally:
            del self._admissions[request]

    def dispatch(self, event: messages.Event) -> None:
        now = time.monotonic()
        refusals: dict[str, Refusal] = {}
        if isinstance(event, messages.Assessed) and event.is_doomed:  # it fails with no process
            self._shown_states.setdefault(event.model, "stopped")
        for action in self.scheduler.handle(event, now):
            with self.events.containing_faults("scheduling"):
                self._perform(action, now, refusals)
        self._publish_states()
        self._set_alarm()

    def _perform(self, action: messages.Action, now: float, refusals: dict[str, Refusal]) -> None:
        match action:
            case messages.Admit(request, name):
                self._decide(request, self.instances[name])
            case messages.Reject(request, name, why):
                if name not in refusals:
                    refusals[name] = self._refusal(why, name, now)
                self._decide(request, refusals[name])
            case messages.Assess(name):
                self.jobs.start("sizing a model", self._lifecycle.assess, name)
            case messages.Start(name):
                self._lifecycle.start(self.as_run(name), self._purpose(name))
                self._prefetcher.starting(name)
                self._prefetcher.check_snapshots(self.as_run(name), self.calls.values())
            case messages.Prepare(name) if name not in self.instances:
                self._prefetcher.read_weights(self.as_run(name))
                self._prefetcher.check_snapshots(self.as_run(name), self.calls.values())
            case messages.Stop(name, reason):
                self._lifecycle.stop(name, reason)
            case messages.Park(name, reason):
                self._lifecycle.park(name, reason)
            case messages.Wake(name):
                self.instances[name].ask_to("serve")

    def _purpose(self, name: str) -> Purpose:
        if (wait := self.scheduler.waits.get(name)) is None:
            return "preload"
        routes = (self.calls[number].route for number in wait.requests if number in self.calls)
        return "load" if all(route == LOAD for route in routes) else "request"

    def _decide(self, request: int, result: Instance | Refusal) -> None:
        if not self._admissions[request].cancelled():
            self._admissions[request].set_result(result)

    def _refusal(self, why: messages.Rejection, name: str, now: float) -> Refusal:
        if why == "paused":
            return self.pauses.refusal()
        if why != "never_fits":
            return explain.rejection(why, name, self.scheduler, self.histories[name].failure, now)
        return explain.never_fits(self.as_run(name), self.scheduler, self.accountant)

    def _publish_states(self) -> None:
        # Those that have ended come first, so that a swap reads in order.
        for name in dict.fromkeys([*self._shown_states, *self.scheduler.turns]):
            model = self.scheduler.models[name]
            shown = self._shown_states.get(name)
            if model.turn is None:
                del self._shown_states[name]
            if model.state == shown:
                continue
            reason = explain.state_reason(model, self.stop_reasons.get(name, ""))
            loaded = shown == "starting" and model.state in ("ready", "draining")
            loaded = loaded and not (model.turn and model.turn.is_woken)
            seconds = model.load_seconds if loaded else None
            if model.turn:
                self._shown_states[name] = model.state
            if model.turn and (pool := self.instances[name].pool):
                pool.tell(DrainChanged(model.state == "draining"))
            follower = self._prefetcher.followers.get(name) if loaded else None
            if follower and follower in self.config.models and follower not in self.instances:
                self._prefetcher.read_weights_later(self.as_run(follower))
            change = {"state": model.state, "reason": reason, "load_seconds": seconds}
            self.events.publish("model", model=name, **change)

    def _set_alarm(self) -> None:
        due = self.scheduler.next_deadline()
        if due != math.inf:  # the loop's clock is coarser than ours
            due = anyio.current_time() + due - time.monotonic() + 0.002
        if due < self._alarm.deadline:
            self._alarm.deadline = due

    async def _keep_time(self) -> None:
        while True:
            with self._alarm:
                await anyio.sleep_forever()
            self._alarm = anyio.CancelScope()
            self.dispatch(messages.TimePassed())

    async def _keep_house(self) -> None:
        while True:
            ttl = self.store.settings.ttl or math.inf
            await anyio.sleep(min(HOUSEKEEPING_INTERVAL, max(ttl, 0.5)))
            self.pauses.end_if_due()
            with self.events.containing_faults("restarting the watchdog"):
                self.services.watchdog.revive()
            with self.events.containing_faults("maintaining the snapshots"):
                await self.store.maintain()
            await self.accountant.write()

    async def _keep_ram(self) -> None:
        """Apart from the rest, as writing gigabytes takes a while."""
        while True:
            await anyio.sleep(min(RAM_INTERVAL, max(self.store.settings.flush_after, 0.1)))
            await self.store.maintain_ram()
