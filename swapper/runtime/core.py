"""The owner of scheduling state: feeds events to the scheduler and starts what it asks for.

`dispatch` never waits, so on one event loop it needs neither a lock nor a mailbox. Slow work runs
in tasks of its own and comes back as another event.
"""

import contextlib
import itertools
import math
import secrets
import socket
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field, replace

import anyio
from anyio.abc import TaskGroup

from swapper.cache.conversations import Outcome
from swapper.cache.records import Scope
from swapper.cache.slots.grants import Grant
from swapper.cache.slots.messages import Closed, DrainChanged
from swapper.cache.slots.messages import Left as SlotLeft
from swapper.cache.slots.scheduler import ServerGone
from swapper.cache.slots.state import SlotRequest
from swapper.cache.slots.tags import known_tags, lora_for
from swapper.cache.snapshots.store import Store
from swapper.config.types import Config, Model
from swapper.engines.launch import command_key
from swapper.errors import Refusal, shutting_down, unknown
from swapper.memory.accountant import Accountant
from swapper.memory.fit_warnings import fit_warnings
from swapper.runtime import explain
from swapper.runtime.calls import Call
from swapper.runtime.history import History, why_no_snapshots
from swapper.runtime.instance import Instance, Services
from swapper.runtime.lifecycle import Lifecycle
from swapper.runtime.prefetch import Prefetcher
from swapper.runtime.specs import spec_of
from swapper.scheduling import messages
from swapper.scheduling.eviction import Limits, Spec
from swapper.scheduling.holding import STRICT, Holding
from swapper.scheduling.scheduler import Scheduler
from swapper.system import descriptors
from swapper.system.process import Watchdog
from swapper.telemetry.activity import Activity
from swapper.telemetry.events import Events
from swapper.telemetry.jobs import Jobs

HOUSEKEEPING_INTERVAL = 2


@dataclass
class Lease:
    instance: Instance
    grant: Grant | None
    outcome: Outcome = field(default_factory=Outcome)


@dataclass
class _Admission:
    decided: anyio.Event = field(default_factory=anyio.Event)
    result: Instance | Refusal | None = None


class Runtime:
    def __init__(self, config: Config, events: Events, tasks: TaskGroup, guard: Watchdog) -> None:
        self.events, self.jobs = events, Jobs(tasks, events)
        self.node = config.cluster.name if config.cluster else socket.gethostname()
        self.store = Store(config.snapshots, self.jobs.start, events.warn)
        self.activity = Activity(lambda: self.config.metrics_max_in_memory)
        events.listen(self.activity.record)
        self.accountant = Accountant(config.budget, events.warn)
        self.services = Services(
            config, events, self.store, self.accountant, guard, self.jobs, self.dispatch
        )
        self.histories: defaultdict[str, History] = defaultdict(History)
        self.scheduler = Scheduler(*self._for_scheduler())
        self._lifecycle = Lifecycle(self.services, self.scheduler, self.histories)
        self.instances = self._lifecycle.instances
        self._prefetcher = Prefetcher(self.services, lambda: self.scheduler.closing)
        self.calls: dict[int, Call] = {}
        self.load: Counter[str] = Counter()  # open calls by model
        self.has_shut_down = False
        self._most_requests = descriptors.most_requests()
        self._numbers = itertools.count(1)
        self._admissions: dict[int, _Admission] = {}
        self._shown_states: dict[str, str] = {}  # of models that have a process
        self._alarm = anyio.CancelScope()

    @property
    def config(self) -> Config:
        return self.services.config

    @classmethod
    @contextlib.asynccontextmanager
    async def running(
        cls, config: Config, config_name: str, events: Events
    ) -> AsyncIterator["Runtime"]:
        with contextlib.closing(Watchdog()) as guard:
            async with anyio.create_task_group() as tasks:
                runtime = cls(config, events, tasks, guard)
                keys = map(command_key, config.models.values())
                with events.containing_faults("opening the snapshots"):
                    await runtime.store.open(keys, config_name)
                with events.containing_faults("sizing a model"):
                    await runtime.accountant.survey(config.models.values())
                for warning in fit_warnings(config.models.values(), runtime.accountant):
                    events.warn(warning)
                runtime.jobs.keep_running("keeping time", runtime._keep_time)
                runtime.jobs.keep_running("housekeeping", runtime._keep_house)
                yield runtime
                await runtime.store.close()
                await runtime.accountant.write()
                tasks.cancel_scope.cancel()

    def serving(self, name: str) -> Instance | None:
        """The model's process, if it can answer now."""
        turn = self.scheduler.turns.get(name)
        return self.instances[name] if turn and turn.phase == "ready" else None

    def may_have_snapshots(self, name: str) -> bool:
        return why_no_snapshots(self.as_run(name), self.histories[name], self.config) is None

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
        outdated = frozenset(
            name
            for name, model in before.models.items()
            if name not in config.models or config.models[name].launch != model.launch
        )
        for name in outdated:
            self.histories[name] = self.histories[name].after_a_change()
            self.accountant.facts.pop(name, None)
        for name, instance in self.instances.items():
            if name not in outdated and not self.scheduler.turns[name].outdated:
                instance.update(self.as_run(name))
        self.dispatch(messages.Reconfigured(*self._for_scheduler(), outdated))
        self.jobs.start("sizing a model", self.accountant.survey, list(config.models.values()))

    def _for_scheduler(self) -> tuple[list[Spec], Limits]:
        models = map(self.as_run, self.config.models)
        specs = [spec_of(m, self.config, self.accountant.need(m).memory) for m in models]
        holding = Holding() if self.config.hold_turns else STRICT
        return specs, Limits(self.accountant.budget, self.config.combinations, holding)

    # Requests

    @contextlib.contextmanager
    def tracking(self, call: Call, *, publish: bool = True) -> Iterator[None]:
        """Give the call its place in line, and publish how it ended."""
        model = self.config.models.get(call.model)
        if publish and model and 0 < model.concurrency_limit <= self.load[call.model]:
            message = f'"{model.id}" is at its concurrencyLimit of {model.concurrency_limit}.'
            raise Refusal("concurrency_limit", message, retry_after=1)
        if len(self.calls) >= (most := self.config.limits.queued_requests):
            message = f"{most} requests are open already, which is limits.queuedRequests."
            raise Refusal("queue_full", message, retry_after=5)
        if len(self.calls) >= self._most_requests:
            message = (
                f"{len(self.calls)} requests are open already, which is all that swapper's limit "
                "of open files allows. Raise it with `ulimit -n`, or LimitNOFILE under systemd."
            )
            raise Refusal("queue_full", message, retry_after=5)
        call.number = next(self._numbers)
        self.load[call.model] += 1
        self.calls[call.number] = call
        try:
            yield
        finally:
            del self.calls[call.number]
            self.load[call.model] -= 1
            if publish:
                self.events.publish("request", **call.describe())

    @contextlib.asynccontextmanager
    async def lease(self, call: Call) -> AsyncIterator[Lease]:
        """The use of a running model, and of a slot if the call needs one. Raises Refusal."""
        lease = None
        try:
            lease = await self._acquire(call)
            call.phase, call.granted_at = "running", time.monotonic()
            lease.instance.count_lease(+1)
            yield lease
        finally:
            if lease:
                lease.instance.count_lease(-1)
            if lease and lease.grant and lease.instance.pool:
                with self.events.containing_faults("freeing a slot"):
                    self._release(call, lease, lease.grant)
            self._admissions.pop(call.number, None)
            answered = lease is not None and lease.outcome.end == "answered"
            self.dispatch(messages.Left(call.number, answered))

    async def _acquire(self, call: Call) -> Lease:
        if call.model not in self.config.models:  # a reload has just taken it away
            raise unknown("model", call.model, list(self.config.models))
        self._check_tag(call)
        while True:
            call.phase, call.granted_at, queued_at = "queued", None, time.monotonic()
            admission = self._admissions[call.number] = _Admission()
            self.dispatch(messages.Arrived(call.number, call.model))
            if not admission.decided.is_set():
                await admission.decided.wait()
            instance = admission.result
            if not isinstance(instance, Instance):
                raise (instance or shutting_down()).with_traceback(None)
            loaded_at = instance.ready_at or 0
            call.load_seconds += max(0.0, loaded_at - max(instance.started_at, queued_at))
            if call.conversation and instance.needs_restart_for(call.owner):
                instance.history.has_several_owners = True
                self.restart(call.model, "its RAM cache holds another key's prompts")
                self.dispatch(messages.Left(call.number))
                continue
            if call.conversation:
                instance.owners.add(call.owner)
            if instance.pool is None or call.conversation is None:
                return Lease(instance, None)
            call.phase = "slot"
            try:
                return Lease(instance, await self._take_slot(call, instance))
            except ServerGone:
                self.dispatch(messages.Left(call.number))
                if self.serving(call.model) is instance:  # the scheduler has yet to hear of it
                    await instance.gone.wait()

    async def _take_slot(self, call: Call, instance: Instance) -> Grant:
        asks, pool, found = call.conversation, instance.pool, instance.server.capabilities
        assert asks and pool and found
        asks = asks if asks.choices <= found.slots else replace(asks, choices=1)
        scope = Scope(call.owner, lora_for(asks, instance.model, found))
        call.slot_request = SlotRequest(call.number, asks, scope, secrets.token_hex(4), call.alone)
        try:
            grant = await pool.acquire(call.slot_request)
        except BaseException:
            pool.tell(SlotLeft(call.number, Outcome()))
            raise
        call.cache, call.reason, call.conversation_id = (
            grant.cache,
            grant.reason,
            grant.conversation,
        )
        call.slot = grant.placement.slot.id if grant.pinned else None
        call.restore_seconds += grant.seconds
        return grant

    def _release(self, call: Call, lease: Lease, grant: Grant) -> None:
        assert lease.instance.pool
        stats, usage = lease.instance.history.stats, lease.outcome.usage
        had_given_up, grant.cache, grant.reason = stats.never_helps, call.cache, call.reason
        lease.instance.pool.tell(SlotLeft(call.number, lease.outcome, call.is_forgotten))
        call.cache, call.reason = grant.cache, grant.reason
        spared = stats.evaluating.time_for(usage.reused if usage else 0) or 0.0
        call.saved_seconds = max(0.0, spared - call.restore_seconds)
        if stats.never_helps and not had_given_up:
            self.events.warn(
                f'"{call.model}" made no use of several restored caches in a row, so it now runs '
                "without snapshots. Its chat template may change from one request to the next."
            )

    def _check_tag(self, call: Call) -> None:
        model = self.config.models.get(call.model)
        if call.tag and model:
            known = known_tags(model, self.histories[model.id].slot_tags)
            if call.tag not in known:
                raise unknown("tag", call.tag, known)

    # The scheduler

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
        admission = self._admissions.pop(request)
        admission.result = result
        admission.decided.set()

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
            follower = self._prefetcher.likely_after(name) if loaded else None
            if follower and follower in self.config.models and follower not in self.instances:
                self.jobs.start(
                    "reading weights ahead", self._prefetcher.guess, self.as_run(follower)
                )
            if model.turn is None:
                del self._shown_states[name]
            self.events.publish(
                "model", model=name, state=model.state, reason=reason, load_seconds=seconds
            )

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

    # Shutting down

    async def shut_down(self) -> None:
        """Turn away whoever waits, let running replies finish, save, and stop every model."""
        self.dispatch(messages.ShutdownBegan())
        for instance in self.instances.values():
            if instance.pool:
                instance.pool.tell(Closed(shutting_down()))
        with anyio.move_on_after(self.config.shutdown_timeout):
            await self._all_stopped()
            while self.calls:  # those to peers, and last bytes to slow clients
                await anyio.sleep(0.02)
        self._interrupt_all()
        await self._all_stopped()
        self.has_shut_down = True

    def hurry(self) -> None:
        """Cut the running replies, and don't wait long for any model to save or to stop."""
        self._interrupt_all()
        for instance in self.instances.values():
            instance.hurry()

    def _interrupt_all(self) -> None:
        message = "swapper shut down before this reply was finished. See shutdownTimeout."
        for call in list(self.calls.values()):
            call.interrupt(Refusal("shutting_down", message))

    async def _all_stopped(self) -> None:
        for instance in list(self.instances.values()):
            await instance.gone.wait()
