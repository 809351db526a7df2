"""The owner of state. The layers above take a lease, read a view, or give a command."""

import contextlib
import math
import secrets
import socket
from collections.abc import AsyncIterator

import anyio
from anyio.abc import TaskGroup

from swapper.cache.caches import Caches
from swapper.config.types import Config
from swapper.memory.accountant import Accountant
from swapper.memory.fit_warnings import fit_warnings, order_warnings, spill_notes
from swapper.runtime.ahead import Ahead
from swapper.runtime.calls import Call, OpenCalls
from swapper.runtime.chat_page import ChatPage
from swapper.runtime.commands import Commands
from swapper.runtime.differences import Differences
from swapper.runtime.models.managed import Models
from swapper.runtime.pauses import Pauses
from swapper.runtime.peers import Peers
from swapper.runtime.preloading import Preloader
from swapper.runtime.requests.leases import Lease, Requests, Served
from swapper.runtime.services import Services
from swapper.runtime.sessions import Sessions
from swapper.runtime.status.reports import Reporter, describe_stopped
from swapper.runtime.status.view import ModelView, View
from swapper.runtime.turns import Turns
from swapper.system import garbage
from swapper.system.machine import Machine
from swapper.telemetry.activity import Activity
from swapper.telemetry.events import Events
from swapper.telemetry.jobs import Jobs
from swapper.telemetry.status import Status

__all__ = ["Call", "Lease", "ModelView", "Runtime", "Served", "describe_stopped"]

HOUSEKEEPING_INTERVAL = 2
RAM_INTERVAL = 1


class Runtime:
    def __init__(self, config: Config, machine: Machine, events: Events, tasks: TaskGroup) -> None:
        self.boot = secrets.token_hex(8)  # tells this run of swapper from all others
        self.machine = machine
        self.clock = machine.clock
        self.events = events
        self.jobs = Jobs(tasks, events)
        self.activity = Activity(config.metrics_max_in_memory)
        events.listen(self.activity.record)

        accountant = Accountant(config.budget, events, machine.clock, config.models.values())
        services = self._services = Services(
            config=config,
            machine=machine,
            events=events,
            jobs=self.jobs,
            accountant=accountant,
            caches=Caches(config, self.jobs, accountant, machine.clock),
        )
        calls = OpenCalls()
        models = self._models = Models(services)
        turns = self._turns = Turns(services, models, calls)
        pauses = self._pauses = Pauses(events, machine.clock, turns)
        node = config.cluster.name if config.cluster else socket.gethostname()
        ahead = self._ahead = Ahead(services, models, turns)

        self.differences = Differences(services, calls)
        self.requests = Requests(
            services=services,
            calls=calls,
            models=models,
            turns=turns,
            pauses=pauses,
            ahead=ahead,
            differences=self.differences,
        )
        self.sessions = Sessions(services, models, turns, self.requests, self.differences)
        self.chat_page = ChatPage(services)
        self.peers = Peers(services)
        self.commands = Commands(
            services=services,
            models=models,
            turns=turns,
            calls=calls,
            requests=self.requests,
            ahead=ahead,
            pauses=pauses,
        )
        self.view = View(
            node=node,
            services=services,
            scheduler=turns.scheduler,
            models=models,
            calls=calls,
            pauses=pauses,
        )
        self._reporter = Reporter(
            node=node,
            services=services,
            scheduler=turns.scheduler,
            models=models,
            calls=calls,
            pauses=pauses,
            activity=self.activity,
        )

    @classmethod
    @contextlib.asynccontextmanager
    async def running(
        cls, config: Config, machine: Machine, events: Events, *, name: str, address: str
    ) -> AsyncIterator["Runtime"]:
        """`name` tells this config from the machine's others, and `address` is where it listens."""
        async with anyio.create_task_group() as tasks:
            runtime = cls(config, machine, events, tasks)
            await runtime._open(name, address)
            yield runtime
            await runtime._close()
            tasks.cancel_scope.cancel()

    @property
    def config(self) -> Config:
        return self._services.config

    def status(self, owner: str | None = None) -> Status:
        """With an owner, it has no request or conversation of any other."""
        return self._reporter.status(owner)

    # The config

    def reconfigure(self, config: Config) -> list[str]:
        """Unchanged models run on. Returns a warning for each that a new budget can't hold."""
        services = self._services
        has_new_budget = config.budget != self.config.budget
        services.config = config
        self.peers.reconfigure()
        services.accountant.setting = config.budget
        services.caches.configure(config)
        self.activity.kept_requests = config.metrics_max_in_memory
        self.differences.forget_removed_keys()
        self._turns.reconfigure(outdated=self._models.reconfigure())
        self.requests.take_on_new_limits()
        self._tell_caches_of_models()
        self.jobs.start("sizing a model", self.estimate_memory)
        self.jobs.start("maintaining the snapshots", self._survey_models)
        return self._unload_what_never_fits() if has_new_budget else []

    def _unload_what_never_fits(self) -> list[str]:
        warnings = []
        for model in self._models.configured():
            for warning in fit_warnings([model.as_run], self._services.accountant):
                warnings.append(warning)
                self._turns.restart(model.name, "the budget no longer holds it")
        return warnings

    async def estimate_memory(self) -> None:
        """Make quick figures for the models that have none yet."""
        await self._services.accountant.survey(list(self.config.models.values()))

    def _tell_caches_of_models(self) -> None:
        models = [model.as_run for model in self._models.configured()]
        self._services.caches.note_models(self.config, models)

    async def _survey_models(self) -> None:
        for model in self._models.configured():
            await model.survey()

    # From swapper's start to its end

    async def _open(self, config_name: str, address: str) -> None:
        caches = self._services.caches
        self.machine.remove_at_exit(caches.ram_folder)
        with self.events.containing_faults("opening the snapshots"):
            await caches.open(self.config.models.values(), config_name, address)
            self._tell_caches_of_models()
            await self._survey_models()
            await caches.maintain_disk()
        with self.events.containing_faults("sizing a model"):
            await self.estimate_memory()
        self._warn_of_sizes()
        with self.events.containing_faults("maintaining the snapshots"):
            await caches.maintain_ram()
        await self._pauses.open(config_name)
        await self.peers.open(config_name)

        preloader = Preloader(self._services, self._models, self._turns)
        self.jobs.keep_running("preloading", preloader.run)
        self.jobs.keep_running("maintaining the snapshots", self._keep_ram)
        self.jobs.keep_running("working ahead", self._ahead.run)
        self.jobs.keep_running("keeping time", self._turns.keep_time)
        self.jobs.keep_running("housekeeping", self._keep_house)

    def _warn_of_sizes(self) -> None:
        accountant = self._services.accountant
        models = self.config.models.values()
        warnings = list(fit_warnings(models, accountant))
        if self.config.budget:
            warnings += order_warnings(models, accountant.devices)
        for warning in warnings:
            self.events.warn(warning)
        for note in spill_notes(models, accountant):
            self.events.tell(note)

    async def _keep_house(self) -> None:
        while True:
            ttl = self.config.snapshot_settings.ttl or math.inf
            await anyio.sleep(min(HOUSEKEEPING_INTERVAL, max(ttl, 0.5)))
            self._pauses.end_if_due()
            self._ahead.tidy()
            garbage.catch_up(len(self.view.calls))
            with self.events.containing_faults("restarting the watchdog"):
                self.machine.keep_guard()
            with self.events.containing_faults("maintaining the snapshots"):
                await self._services.caches.maintain_disk()
            await self._services.accountant.write()

    async def _keep_ram(self) -> None:
        """Move snapshots from RAM to the disk. It has its own loop, as that can take minutes."""
        while True:
            flush_after = self.config.snapshot_settings.flush_after
            await anyio.sleep(min(RAM_INTERVAL, max(flush_after, 0.1)))
            await self._services.caches.maintain_ram()

    async def _close(self) -> None:
        await self._services.caches.close()
        await self._services.accountant.write()
