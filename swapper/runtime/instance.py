"""One process of a model: started, probed, served, parked, saved and stopped."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

import anyio
import httpx
from anyio.abc import TaskGroup
from anyio.to_thread import run_sync

from swapper.cache.slots.messages import Closed, RestoreAsked, Retagged
from swapper.cache.slots.pool import SlotPool
from swapper.cache.slots.scheduler import ServerGone
from swapper.cache.slots.state import Slot
from swapper.config.types import Model
from swapper.config.units import format_duration
from swapper.engines import engine_for, failures
from swapper.engines.access import bearer
from swapper.engines.base import Server
from swapper.engines.capabilities import EngineError
from swapper.engines.launch import ReadyProcess
from swapper.engines.parking import parking_for
from swapper.engines.readiness import Readiness
from swapper.runtime import misses, stopping
from swapper.runtime.cache_setup import CacheSetup
from swapper.runtime.downloads import Download
from swapper.runtime.health import HEALTH_PATIENCE, wait_until_hung
from swapper.runtime.history import History
from swapper.runtime.parker import Parker
from swapper.runtime.services import Services
from swapper.scheduling import messages
from swapper.system import descriptors
from swapper.system.devices import Memory
from swapper.system.ports import is_listening
from swapper.system.process import Child
from swapper.system.transport import health
from swapper.telemetry.jobs import Jobs
from swapper.telemetry.log import Tail

SHORT_GRACE = 0.2  # llama-server ignores SIGTERM while it works for a client that has left
MEASURING_INTERVAL = 1.0
SHORTEST_SECRET = 16  # a shorter key of the command's own could be an ordinary word
LAST_GRACE = 2  # for saving, and again for stopping, once the user won't wait any longer

Asked = Literal["serve", "park", "stop"]
Purpose = Literal["request", "load", "preload"]  # of a start


class _Failure(Exception):
    pass


class Instance:
    def __init__(
        self, model: Model, port: int, history: History, services: Services, purpose: Purpose
    ) -> None:
        self.model, self.port, self.history, self.services = model, port, history, services
        self.started_at = time.monotonic()
        self.ready_at: float | None = None
        self.engine, self.server = engine_for(model), Server("")
        self.pool: SlotPool | None = None
        self._leases = 0
        self.owners: set[str] = set()  # whose prompts the process has seen
        self.exit_code: int | None = None  # if it ended by itself
        self.failure: str | None = None
        self.stop_reason = ""  # if it stops by its own decision
        self.child: Child | None = None
        self._failed = anyio.Event()  # set once `failure` says why
        self.gone = anyio.Event()
        self._health_path: str | None = None
        self._started: ReadyProcess | None = None
        self._key: str | None = None  # for its health checks
        self.output, self.download = Tail(), Download()
        self._own_port: int | None = None
        self._acquainting = anyio.Lock()
        self._used = anyio.Event()
        self._load_seconds = 0.0
        self._purpose, self._caches = purpose, CacheSetup(self.engine, history, services)
        self._parker: Parker | None = None
        self.is_waking = self._has_served = False
        self._hangs = False
        self._counted: Memory | None = None
        self._output_ended = anyio.Event()
        self._readiness = Readiness()
        self._asked: Asked = "serve"
        self._has_news = anyio.Event()
        self._life = anyio.CancelScope()
        self._stopping = anyio.CancelScope()

    @property
    def slots(self) -> list[Slot]:
        return self.pool.scheduler.slots if self.pool else []

    def ask_to(self, thing: Asked) -> None:
        self._asked = thing
        self._has_news.set()
        is_unused = self._purpose == "preload" and not (self._has_served or self._parker)
        if thing == "stop" and (self.ready_at is None or is_unused):  # it has nothing to save
            self._hangs = self.engine.runs_here  # and llama-server may miss a signal now
            self._life.cancel()

    def abandon_jobs(self) -> None:
        if self._parker:
            self._parker.abandon_jobs()

    def hurry(self) -> None:
        """It is being stopped, and may be frozen."""
        self._hangs, now = True, anyio.current_time()
        self._life.deadline = min(self._life.deadline, now + LAST_GRACE)
        self._stopping.deadline = min(self._stopping.deadline, now + 2 * LAST_GRACE)

    def needs_restart_for(self, owner: str) -> bool:
        """Whether its RAM cache may hold another key's prompts, and could be turned off."""
        found = self.server.capabilities
        return bool(self.pool and found and found.ram_cache == "on" and self.owners - {owner})

    def update(self, model: Model) -> None:
        """Take on settings that need no restart."""
        self.model = model
        if self.pool:
            self.pool.tell(Retagged([self.history.tags_of(model, slot.id) for slot in self.slots]))

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        self._leases, self._has_served = self._leases + 1, True
        self._used.set()
        try:
            yield
        finally:
            self._leases -= 1

    async def wait_for_failure(self) -> str | None:
        """After a broken connection: what has happened to the server, if it is at fault."""
        path = self._health_path
        auth = self.server.access.auth
        if self.failure or not path or await health(self.server.url + path, 2, auth) != 200:
            with anyio.move_on_after(1):  # its sockets close a moment before its exit is reported
                await self._failed.wait()
        return self.failure

    async def run(self) -> None:
        try:
            with contextlib.ExitStack() as cleanup:
                async with anyio.create_task_group() as background:
                    try:
                        with self._life:
                            await self._live(background, cleanup)
                    except Exception as error:  # it costs one process, and not the service
                        fault = self.services.events.fault("running a model", error)
                        self._fail(f"was stopped by {fault}. See swapper's log.")
                    finally:
                        if self.pool:
                            self.pool.tell(Closed(ServerGone()))
                            self._note_unsaved()
                    with self._stopping:
                        await self._end()
                    background.cancel_scope.cancel()
        finally:
            try:
                if self.child:
                    await self.child.close()
            finally:
                await self.services.accountant.close(self.model.id)

    async def _live(self, background: TaskGroup, cleanup: contextlib.ExitStack) -> None:
        events = self.services.events
        async with anyio.create_task_group() as tasks:
            jobs = Jobs(tasks, events)
            try:
                await self._start(Jobs(background, events), jobs, cleanup)
            except (EngineError, _Failure) as error:
                if isinstance(error, EngineError):
                    with anyio.move_on_after(1):  # its exit, if that is the cause, says more
                        await self._failed.wait()
                self._fail(f"could not start: {error}")
                return
            loaded_at = time.monotonic()
            download_seconds = max(0.0, self.download.advanced_at - self.started_at)
            self._load_seconds = loaded_at - self.started_at - download_seconds
            self.history.sizing.note_load(self.model, self.services.accountant)
            if self.services.accountant.must_measure_first(self.model):
                with events.containing_faults("measuring memory"):
                    await self._measure()
            if (parking := parking_for(self.model)) and not self.pool:
                self._parker = Parker(parking, self.server, self.services)
                await self._parker.prepare(self.services.accountant.need(self.model).memory)
            self.history.loads += 1
            self.history.previous_sizing = None
            if self._purpose == "preload":
                self._restore_last_conversation()
            await self._serve(loaded_at, download_seconds)
            while self._parker and self._asked == "park" and await self._stay_parked(self._parker):
                await self._serve(time.monotonic(), 0)
            await self._last_things()
            tasks.cancel_scope.cancel()

    def _restore_last_conversation(self) -> None:
        if self.pool and self._caches.mover and (snapshot := self._caches.mover.latest()):
            self.owners.add(snapshot.record.scope.owner)
            self.pool.tell(RestoreAsked(snapshot))

    async def _serve(self, ready_at: float, download_seconds: float) -> None:
        """Until it is asked to park or to stop."""
        self.ready_at, remains = ready_at, self._parker.remains if self._parker else None
        self.services.dispatch(messages.Started(self.model.id, download_seconds, remains))
        async with anyio.create_task_group() as tasks:
            jobs = Jobs(tasks, self.services.events)
            jobs.keep_running("measuring memory", self._keep_measuring)
            jobs.keep_running("checking a model's health", self._keep_checking_health)
            await self._until_asked("park", "stop")
            if self._parker:
                await self._parker.finish_jobs()
            tasks.cancel_scope.cancel()

    async def _last_things(self) -> None:
        """The measurement also tells by how much each GPU's use must fall afterwards."""
        meter = self.services.accountant.meter_of(self.model.id)

        async def measure() -> None:
            if meter.is_parked:  # which says nothing of what it needs
                await run_sync(lambda: meter.sample(None, quickly=True))
            else:
                await self._measure(quickly=True)

        async with anyio.create_task_group() as tasks:
            Jobs(tasks, self.services.events).start("measuring memory", measure)
            if self.pool:
                await self.pool.save_all()
            self.history.stats.note_stop()

    async def _stay_parked(self, parker: Parker) -> bool:
        """Returns whether it has woken. A health check meanwhile might use the GPU."""
        services, name = self.services, self.model.id
        try:
            remains = await parker.park()
            await services.accountant.refresh()
            services.dispatch(messages.Parked(name, remains, services.accountant.budget))
            await self._until_asked("serve", "stop")
            if self._asked == "stop":
                return False
            self.started_at, self.is_waking = time.monotonic(), True
            await services.store.room.give_way()
            await parker.wake()
        except EngineError as error:
            what = f"could not be {'woken' if self.is_waking else 'parked'}"
            services.events.warn(f'"{name}" {what}: {error}.')
            self.stop_reason = f"it {what}"
            services.dispatch(messages.Broke(name))
            return False
        self.is_waking, self._counted = False, None
        seconds = time.monotonic() - self.started_at
        services.events.tell(f"{name}: woke in {format_duration(seconds)}")
        return True

    async def _until_asked(self, *things: Asked) -> None:
        while self._asked not in things:
            self._has_news = anyio.Event()
            await self._has_news.wait()

    async def _start(self, background: Jobs, jobs: Jobs, cleanup: contextlib.ExitStack) -> None:
        model, services, config = self.model, self.services, self.services.config
        if not model.cmd:
            raise _Failure(failures.NO_COMMAND)
        await descriptors.wait_for_spare()
        setup = await self._caches.prepare(self.port, cleanup)
        # A first load keeps its warm-up, which shows whether it fits and what it takes.
        is_known = services.accountant.has_measured(model)
        setup = replace(setup, skips_warm_up=self._purpose == "request" and is_known)
        launch = await run_sync(self.engine.plan, setup)
        if (port := launch.own_port) and not model.port and is_listening(port):
            raise _Failure(failures.port_taken(port))
        if parking := parking_for(model):
            env = {**parking.variables, **launch.command.env}
            launch = replace(launch, command=replace(launch.command, env=env))
        await services.store.room.give_way()
        meter, self._own_port = await services.accountant.open(model), port
        self._key = launch.key
        try:
            self.child = await Child.spawn(launch.command, services.watchdog)
            meter.pid = self.child.pid
        except OSError as error:
            name, fix = launch.command.argv[0], self.engine.how_to_install()
            raise _Failure(failures.unusable_program(name, error, fix)) from None
        background.keep_running("reading a model's output", self._read_output, self.child)
        jobs.start("watching a model", self._notice_exit, self.child)

        with anyio.move_on_after(config.health_check_timeout) as loading:
            look = partial(self.engine.downloads, self.child.pid)
            async with self.download.extending(loading, config.health_check_timeout, look):
                url = await self._readiness.wait(launch.url, launch.health_path, bearer(launch.key))
            patience = max(config.stall_timeout, HEALTH_PATIENCE) if config.stall_timeout else None
            started = ReadyProcess(setup, launch, self.child.pid, url, patience, self._give_up)
            self.server = await self.engine.connect(started)
            self._started = started
            self._health_path = launch.health_path
            if launch.health_path:
                await self._get_acquainted(started)
        if loading.cancelled_caught:
            raise _Failure(
                f"it was still not ready after {config.health_check_timeout:g} s, so swapper "
                f"stopped it. {self.engine.explain(self.output.text())} If it is only slow, raise "
                f"healthCheckTimeout; else check that {launch.url}{launch.health_path} answers."
            )
        if found := self.server.capabilities:
            with services.events.containing_faults("sizing a model"):
                await services.accountant.reassess(model, found.fingerprint != launch.fingerprint)
        self.pool = await self._caches.open_pool(launch, self.server, jobs)
        self.update(self.model)
        if self.pool:
            jobs.keep_running("managing slots", self.pool.run)

    async def make_usable(self) -> None:
        """Before a request. A server with no health check may only now have begun to answer."""
        if self._started is None or self._health_path:
            return
        patience = anyio.move_on_after(self.services.config.health_check_timeout)
        async with self._acquainting:
            with patience, contextlib.suppress(EngineError):  # the request will fail the same way
                while self.server.access.is_open is None and not self.failure:
                    await self._get_acquainted(self._started)
                    if not self.history.settings:  # else it must not answer before it has them
                        break
                    await anyio.sleep(0.02)

    async def _get_acquainted(self, started: ReadyProcess) -> None:
        """Test its port, and give it the settings that clients gave its earlier processes."""
        access = self.server.access
        if access.is_open is None:
            access = await self.engine.try_port(started)
        self.server.access = access
        if access.is_open is None and not self._health_path:
            return
        is_open = access.is_open is not False
        if is_open and not (self.model.open_port or self.history.is_port_open):
            fix = self.engine.how_to_close_port(self.server)
            self.services.events.warn(
                f'"{self.model.id}" answers anyone on its own port, as swapper could not close '
                f"that. {fix}. If that is as you want it, set `openPort: true`."
            )
        self.history.is_port_open = is_open
        for setting in list(self.history.settings):
            try:
                await self.server.apply(setting)
            except EngineError as error:
                if not error.status:
                    raise
                self.history.settings.remove(setting)
                what = f'What was set with {setting.path} no longer holds for "{self.model.id}"'
                self.services.events.warn(f"{what}: {error}.")

    def _note_unsaved(self) -> None:
        store, crashed = self.services.store, "its server ended before its cache was saved"
        cause = crashed if self.failure else misses.why_unsaved(self.model, self.history, store)
        misses.note_unsaved(self.slots, self.model, store, cause)

    async def _measure(self, *, quickly: bool = False) -> None:
        accountant = self.services.accountant
        port = None if self.engine.runs_here else httpx.URL(self.server.url).port
        need = await accountant.measure(self.model, port, self._load_seconds, quickly=quickly)
        if need is not None and need != self._counted:
            self._counted = need
            self.services.dispatch(messages.Measured(self.model.id, need, accountant.budget))

    async def _keep_measuring(self) -> None:
        """While it is used: llama.cpp reserves its buffers again when its graph changes."""
        while True:
            await anyio.sleep(MEASURING_INTERVAL)
            self._used, is_busy = anyio.Event(), self._leases > 0
            await self._measure()
            if not (is_busy or self._parker):  # whose jobs may outlive their requests
                await self._used.wait()

    async def _keep_checking_health(self) -> None:
        if self._health_path:
            path = self._health_path
            await wait_until_hung(self.server, path, self.services, lambda: self._leases > 0)
            self._give_up()

    def _give_up(self) -> None:
        self._hangs = True
        self._fail("stopped answering, so swapper is replacing it.")

    async def _read_output(self, child: Child) -> None:
        def on_lines(lines: str) -> None:
            lines = self.services.config.redact(self.engine.without_requests(lines))
            if self._key and len(self._key) >= SHORTEST_SECRET:
                lines = lines.replace(self._key, "[secret]")
            self.output.add(lines)
            self.history.output.add(lines)
            if self.ready_at is None and self.engine.hear(lines):
                self._readiness.look_now()
            self.services.events.publish("output", model=self.model.id, text=lines)

        await child.read_output(on_lines)
        self._output_ended.set()

    async def _notice_exit(self, child: Child) -> None:
        code = self.exit_code = await child.wait()
        with anyio.move_on_after(0.2):  # a grandchild may keep the pipe open
            await self._output_ended.wait()
        doing = "waking" if self.is_waking else "parked" if self._asked == "park" else "serving"
        when = f"while {'loading' if self.ready_at is None else doing}"
        output = self.output.text()
        cause = self.engine.explain(output if self.ready_at is None else output[-2000:])
        if code == 0 and not (self._has_served or self.engine.can_resize):
            cause = f"{failures.IN_THE_BACKGROUND} {cause}"
        self._fail(f"{failures.describe_exit(code)} {when}. {cause}")

    def _fail(self, what: str) -> None:
        if self.failure is None:
            message = self.services.config.redact(f'Model "{self.model.id}" {what}')
            self.failure = self.history.failure = message
            self.services.dispatch(messages.Broke(self.model.id))
            self._failed.set()
        self._life.cancel()

    async def _end(self) -> None:
        if self.child:
            is_stuck = self._hangs or (self.pool and self.pool.scheduler.lingering)
            grace = SHORT_GRACE if is_stuck and not self.model.cmd_stop else None
            warn = self.services.events.warn
            await stopping.stop(self.child, self.engine, self._own_port, grace, warn)
            with anyio.move_on_after(0.05):
                await self._output_ended.wait()
