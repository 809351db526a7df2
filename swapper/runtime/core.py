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

from swapper.cache.slots.messages import DrainChanged
from swapper.cache.snapshots.store import Store
from swapper.config.types import Config, Model
from swapper.errors import Refusal
from swapper.memory.accountant import Accountant
from swapper.memory.fit_warnings import fit_warnings
from swapper.runtime import explain, snapshot_identity
from swapper.runtime.calls import Call
from swapper.runtime.history import History
from swapper.runtime.instance import Instance, Services
from swapper.runtime.lifecycle import Lifecycle
from swapper.runtime.model_specs import spec_of
from swapper.runtime.prefetch import Prefetcher
from swapper.scheduling import messages
from swapper.scheduling.eviction import Limits, Spec
from swapper.scheduling.hold_turns import STRICT, HoldPolicy
from swapper.scheduling.scheduler import Scheduler
from swapper.system.process import Watchdog
from swapper.telemetry.activity import Activity
from swapper.telemetry.events import Events
from swapper.telemetry.jobs import Jobs

HOUSEKEEPING_INTERVAL = 2


class Core:
    def __init__(self, config: Config, events: Events, tasks: TaskGroup, guard: Watchdog) -> None:
        self.events, self.jobs = events, Jobs(tasks, events)
        self.node = config.cluster.name if config.cluster else socket.gethostname()
        self.store = Store(config.snapshots, self.jobs)
        self.activity = Activity(lambda: self.config.metrics_max_in_memory)
        events.listen(self.activity.record)
        self.accountant = Accountant(config.budget, events.warn)
        parts = self.store, self.accountant, guard, self.jobs
        self.services = Services(config, events, *parts, self.dispatch)
        self.histories: defaultdict[str, History] = defaultdict(History)
        self.scheduler = Scheduler(*self._for_scheduler())
        self._lifecycle = Lifecycle(self.services, self.scheduler, self.histories)
        self.instances = self._lifecycle.instances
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

    async def open(self, config_name: str) -> None:
        models = self.config.models.values()
        with self.events.containing_faults("opening the snapshots"):
            await self.store.open(models, config_name)
            self._note_config()
            await self._survey_snapshots()
            await self.store.maintain()
        with self.events.containing_faults("sizing a model"):
            await self.accountant.survey(models)
        for warning in fit_warnings(models, self.accountant):
            self.events.warn(warning)
        self.jobs.keep_running("keeping time", self._keep_time)
        self.jobs.keep_running("housekeeping", self._keep_house)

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
        self.store.configure(config.snapshots)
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

    def _for_scheduler(self) -> tuple[list[Spec], Limits]:
        models = map(self.as_run, self.config.models)
        specs = [spec_of(m, self.config, self.accountant.need(m).memory) for m in models]
        holding = HoldPolicy() if self.config.hold_turns else STRICT
        return specs, Limits(self.accountant.budget, self.config.combinations, holding)

    async def admit(self, request: int, name: str) -> Instance:
        """Wait for the model's turn. Raises Refusal. However it ends, `Left` must be sent."""
        admission = self._admissions[request] = asyncio.get_running_loop().create_future()
        try:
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
                self._lifecycle.start(self.as_run(name))
                self._prefetcher.starting(name)
                self._prefetcher.check_snapshots(self.as_run(name), self.calls.values())
            case messages.Prepare(name):
                self._prefetcher.read_weights(self.as_run(name))
                self._prefetcher.check_snapshots(self.as_run(name), self.calls.values())
            case messages.Stop(name, reason):
                self._lifecycle.stop(name, reason)

    def _decide(self, request: int, result: Instance | Refusal) -> None:
        if not self._admissions[request].cancelled():
            self._admissions[request].set_result(result)

    def _refusal(self, why: messages.Rejection, name: str, now: float) -> Refusal:
        if why != "never_fits":
            return explain.rejection(why, name, self.scheduler, self.histories[name].failure, now)
        return explain.never_fits(self.as_run(name), self.scheduler, self.accountant)

    def _publish_states(self) -> None:
        # Those that have ended come first, so that a swap reads in order.
        for name in dict.fromkeys([*self._shown_states, *self.scheduler.turns]):
            model = self.scheduler.models[name]
            shown = self._shown_states.get(name)
            if model.state == shown:
                continue
            reason = explain.state_reason(model, self._lifecycle.stop_reasons.get(name, ""))
            loaded = shown == "starting" and model.state in ("ready", "draining")
            seconds = model.load_seconds if loaded else None
            self._shown_states[name] = model.state
            if model.turn and (pool := self.instances[name].pool):
                pool.tell(DrainChanged(model.state == "draining"))
            follower = self._prefetcher.followers.get(name) if loaded else None
            if follower and follower in self.config.models and follower not in self.instances:
                self._prefetcher.read_weights_later(self.as_run(follower))
            if model.turn is None:
                del self._shown_states[name]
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
            with self.events.containing_faults("restarting the watchdog"):
                self.services.watchdog.revive()
            with self.events.containing_faults("maintaining the snapshots"):
                await self.store.maintain()
            await self.accountant.write()
