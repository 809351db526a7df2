"""One process of a model: loaded, serving, perhaps parked and woken, and then saved and stopped."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Literal

import anyio
from anyio.to_thread import run_sync

from swapper.cache.server_cache import ServerCache
from swapper.config.types import Model
from swapper.config.units import format_duration
from swapper.engines import engine_for, failures
from swapper.engines.base import Server, Start
from swapper.engines.capabilities import EngineError
from swapper.engines.launch import ReadyProcess
from swapper.engines.parking import parking_for
from swapper.engines.salting import Salting
from swapper.runtime.models.child import CannotStart, Child
from swapper.runtime.models.handshake import Handshake
from swapper.runtime.models.health import patience_for_calls, wait_until_hung
from swapper.runtime.models.history import History
from swapper.runtime.models.life import Failure, Life, Purpose
from swapper.runtime.models.parker import Parker
from swapper.runtime.models.use import Measurer, Report, Use
from swapper.runtime.services import Services
from swapper.scheduling import messages
from swapper.system import descriptors
from swapper.telemetry.jobs import Jobs
from swapper.telemetry.log import Tail

Order = Literal["serve", "park", "stop"]


@dataclass(frozen=True)
class Loaded:
    """What a process has once its server answers."""

    server: Server
    health_path: str | None
    handshake: Handshake
    cache: ServerCache | None  # None for a server without slots
    measurer: Measurer
    parker: Parker | None
    salting: Salting


@dataclass(frozen=True)
class Surroundings:
    """Where a process's background work runs, for as long as the process lives."""

    until_stopped: Jobs  # these go on while it is being stopped
    until_stopping: Jobs
    cleanup: contextlib.ExitStack


class Process:
    def __init__(
        self,
        model: Model,
        port: int,
        purpose: Purpose,
        history: History,
        services: Services,
        report: Report,
    ) -> None:
        self.model = model
        self.port = port
        self.purpose = purpose
        self.history = history  # of the command that it runs; it sets none of its fields
        self.use = Use()
        self.life = Life(model.id, services, report)
        self.child: Child | None = None
        self.loaded: Loaded | None = None
        self._engine = engine_for(model)
        self._services = services
        self._report = report
        self._order: Order = "serve"
        self._ordered = anyio.Event()

    @property
    def cache(self) -> ServerCache | None:
        return self.loaded.cache if self.loaded else None

    @property
    def downloaded_bytes(self) -> int | None:
        """How much its server has downloaded so far, while it is fetching the model."""
        return self.child.download.size if self.child else None

    @property
    def _parker(self) -> Parker | None:
        return self.loaded.parker if self.loaded else None

    # Orders

    def order(self, order: Order) -> None:
        self._order = order
        self._ordered.set()
        is_unused = self.purpose == "preload" and not (self.use.has_served or self._parker)
        if order == "stop" and (self.life.ready_at is None or is_unused):  # it has nothing to save
            self.life.abandon(may_miss_a_signal=self._engine.runs_here)

    def abandon_jobs(self) -> None:
        """Wait no longer for work that has outlived its request."""
        if self._parker:
            self._parker.abandon_jobs()

    async def _until_ordered_to(self, *orders: Order) -> None:
        while self._order not in orders:
            self._ordered = anyio.Event()
            await self._ordered.wait()

    # From its start to its end

    @contextlib.asynccontextmanager
    async def living(self) -> AsyncIterator[Surroundings]:
        """Load and serve within this. A failure cancels the body, and leaving stops the process."""
        try:
            with contextlib.ExitStack() as cleanup:
                async with anyio.create_task_group() as tasks:
                    until_stopped = Jobs(tasks, self._services.events)
                    async with self.life.lasting() as until_stopping:
                        yield Surroundings(until_stopped, until_stopping, cleanup)
                    await self._stop()
                    tasks.cancel_scope.cancel()
        finally:
            try:
                if self.child:
                    await self.child.close()
            finally:
                await self._services.accountant.close(self.model.id)

    async def _stop(self) -> None:
        if self.life.failure:  # a server that was already dying may have answered wrongly
            self.history.standing.answers.forget()
        is_stuck = self.life.may_be_stuck
        if cache := self.cache:
            is_stuck |= cache.works_for_nobody
            cache.close(has_crashed=self.life.failure is not None)
        if self.child:
            with self.life.stopping:
                await self.child.stop(is_stuck=is_stuck)

    def failure(self) -> Failure | None:
        """Once it has ended, with the cause that its whole output shows."""
        failure = self.life.failure
        if failure and failure.stage == "loading" and self.child:
            return replace(failure, cause=failure.cause or self.child.diagnose())
        return failure

    # Loading

    async def load(self, log: Tail, around: Surroundings) -> Loaded | None:
        """None if it has failed. `log` gets its output."""
        try:
            self.loaded = await self._load(log, around)
        except CannotStart as error:
            self.life.fail(f"could not start: {error}")
        except EngineError as error:
            await self.life.wait_for_failure(1)  # its exit, if that is the cause, says more
            self.life.fail(f"could not start: {error}")
        return self.loaded

    async def _load(self, log: Tail, around: Surroundings) -> Loaded:
        services = self._services
        accountant = services.accountant
        model = self.model
        history = self.history
        if not model.cmd:
            raise CannotStart(failures.NO_COMMAND)
        await descriptors.wait_for_spare()
        prepared = await history.cache.prepare(
            self._engine, self.port, services.config, around.cleanup
        )
        is_awaited = self.purpose == "request"
        setup = replace(
            prepared.setup,
            # A first load keeps its warm-up, which shows whether it fits and what it takes.
            skips_warm_up=is_awaited and accountant.has_measured(model),
            drops_translation=history.drops_translation,
            is_awaited=is_awaited,
            earlier=history.capabilities,
            answers=history.standing.answers,
        )
        start = await run_sync(self._engine.plan, setup)

        child = self.child = await Child.spawn(self._engine, start, services)
        around.until_stopped.keep_running("reading a model's output", child.read_output, log)
        around.until_stopping.start("watching a model", self._notice_exit, child)
        server, handshake = await self._connect(child, start, around.until_stopping)
        if found := server.capabilities:
            with services.events.containing_faults("sizing a model"):
                await accountant.reassess(model, found.fingerprint != start.launch.fingerprint)

        jobs = around.until_stopping
        cache = await history.cache.open(model, prepared, server, services.config, jobs)
        if cache:
            jobs.keep_running("managing slots", cache.run)
        jobs.start("asking for a list of models", history.standing.ask_for_list, model, server)
        child.note_load()
        load_seconds = self.life.note_load(child.download.advanced_at)
        parking = None if cache else parking_for(model)
        return Loaded(
            server=server,
            health_path=start.launch.health_path,
            handshake=handshake,
            cache=cache,
            measurer=Measurer(self._engine, server, accountant, self._report, load_seconds),
            parker=Parker(parking, server, services) if parking else None,
            salting=Salting(model, server),
        )

    async def _connect(self, child: Child, start: Start, jobs: Jobs) -> tuple[Server, Handshake]:
        config = self._services.config
        fell_silent = anyio.Event()
        jobs.start("watching a model", self._notice_silence, fell_silent)
        with anyio.move_on_after(config.health_check_timeout) as loading:
            started = ReadyProcess(
                setup=start.setup,
                launch=start.launch,
                pid=child.pid,
                url=await child.wait_until_ready(loading, config.health_check_timeout),
                patience=patience_for_calls(config.stall_timeout),
                machine=self._services.machine,
                fell_silent=fell_silent,
            )
            server = await start.connect(started)
            handshake = Handshake(self.model, start, started, server, self.history.standing)
            await handshake.do_after_load()
            return server, handshake
        raise CannotStart(
            f"it was still not ready after {config.health_check_timeout:g} s, so swapper stopped "
            f"it. {child.explain()} If it is only slow, raise healthCheckTimeout; else check that "
            f"{start.launch.url}{start.launch.health_path} answers."
        )

    async def measure_load(self, loaded: Loaded) -> None:
        """Before it serves, unless that can wait."""
        services = self._services
        if services.accountant.must_measure_first(self.model):
            with services.events.containing_faults("measuring memory"):
                await loaded.measurer.measure()

    # Serving

    async def serve(self, loaded: Loaded) -> None:
        """Until it is ordered to stop, with any parking in between. Then its caches are saved."""
        services = self._services
        if loaded.parker:
            await loaded.parker.prepare(services.accountant.need(self.model).memory)
        is_preloaded = self.purpose == "preload"
        owner = loaded.cache.restore_last_conversation() if loaded.cache and is_preloaded else None
        if owner is not None:
            self.use.owners.add(owner)

        await self._take_turn(loaded)
        while loaded.parker and self._order == "park" and await self._stay_parked(loaded.parker):
            await self._take_turn(loaded)

        async with anyio.create_task_group() as tasks:
            jobs = Jobs(tasks, services.events)
            jobs.start("measuring memory", loaded.measurer.measure_before_stop)
            if loaded.cache:
                await self._save_before_stop(loaded, loaded.cache)

    async def _save_before_stop(self, loaded: Loaded, cache: ServerCache) -> None:
        """A save may take minutes, so only a health check can tell soon that the server hangs."""
        async with anyio.create_task_group() as tasks:
            jobs = Jobs(tasks, self._services.events)
            jobs.keep_running("checking a model's health", self._keep_checking_health, loaded)
            await cache.save_before_stop()
            tasks.cancel_scope.cancel()

    async def _take_turn(self, loaded: Loaded) -> None:
        """Until it is ordered to park or to stop."""
        parker = loaded.parker
        found = loaded.server.capabilities
        self.life.begin_turn(
            parked_need=parker.remains if parker else None, slots=found.slots if found else None
        )
        async with anyio.create_task_group() as tasks:
            jobs = Jobs(tasks, self._services.events)
            measuring = loaded.measurer.keep_measuring
            jobs.keep_running("measuring memory", measuring, self.use, parker is not None)
            jobs.keep_running("checking a model's health", self._keep_checking_health, loaded)
            await self._until_ordered_to("park", "stop")
            if parker:
                await parker.finish_jobs()
            tasks.cancel_scope.cancel()

    async def _stay_parked(self, parker: Parker) -> bool:
        """Returns whether it has woken. A health check meanwhile might use the GPU."""
        services = self._services
        name = self.model.id
        try:
            self.life.begin_parking()
            remains = await parker.park()
            await services.accountant.refresh()
            self._report(messages.Parked(name, remains, services.accountant.budget))
            await self._until_ordered_to("serve", "stop")
            if self._order == "stop":
                return False
            self.life.begin_waking()
            await services.caches.give_way()
            await parker.wake()
        except EngineError as error:
            what = "could not be woken" if self.life.stage == "waking" else "could not be parked"
            services.events.warn(f'"{name}" {what}: {error}.')
            self.life.resign(f"it {what}")
            return False
        services.events.tell(f"{name}: woke in {format_duration(self.life.note_waking())}")
        return True

    # Noticing that something is wrong

    async def find_failure(self) -> str | None:
        """After a broken connection: what has happened to the server, if it is at fault."""
        if self.life.failure or not await self._is_healthy():
            await self.life.wait_for_failure(1)  # its sockets close before its exit is reported
        return self.life.failure.message if self.life.failure else None

    async def _is_healthy(self) -> bool:
        if not (self.loaded and self.loaded.health_path):
            return False
        server = self.loaded.server
        url = server.url + self.loaded.health_path
        return await server.machine.status_of(url, 2, server.access.auth) == 200

    async def _keep_checking_health(self, loaded: Loaded) -> None:
        if loaded.health_path:
            await wait_until_hung(loaded.server, loaded.health_path, self.use, self._services)
            self.life.give_up()

    async def _notice_silence(self, fell_silent: anyio.Event) -> None:
        await fell_silent.wait()
        self.life.give_up()

    async def _notice_exit(self, child: Child) -> None:
        code = await child.wait_for_exit()
        cause = child.explain()
        may_have_detached = code == 0 and not self._engine.can_resize
        if may_have_detached and (child.has_listener() or not self.use.has_served):
            cause = f"{failures.IN_THE_BACKGROUND} {cause}"
        self.life.fail(f"{failures.describe_exit(code)} while {self.life.stage}. {cause}")
