"""The owner of state. The layers above take a lease, read a view, or give a command."""

import contextlib
from collections.abc import AsyncIterator

import anyio

from swapper.config.types import Config
from swapper.config.units import format_size
from swapper.runtime.calls import Call
from swapper.runtime.commands import Commands
from swapper.runtime.core import Core
from swapper.runtime.leases import Lease, Requests
from swapper.runtime.status import describe_stopped
from swapper.runtime.view import ModelView, View
from swapper.system.process import Watchdog
from swapper.telemetry.events import Events

__all__ = ["Call", "Lease", "ModelView", "Runtime", "describe_stopped"]


class Runtime:
    def __init__(self, core: Core) -> None:
        self._core, self.requests, self.view = core, Requests(core), View(core)
        self.commands = Commands(core, self.requests)
        self.events, self.jobs, self.activity = core.events, core.jobs, core.activity

    @property
    def config(self) -> Config:
        return self._core.config

    @classmethod
    @contextlib.asynccontextmanager
    async def running(
        cls, config: Config, name: str, address: str, events: Events
    ) -> AsyncIterator["Runtime"]:
        """`name` tells this config from the machine's others, and `address` is where it listens."""
        with contextlib.closing(Watchdog()) as guard:
            async with anyio.create_task_group() as tasks:
                core = Core(config, events, tasks, guard)
                await core.open(name, address)
                yield cls(core)
                if size := core.store.ram.size:
                    events.tell(f"Writing {format_size(size)} of snapshots from RAM to the disk.")
                await core.store.close()
                await core.accountant.write()
                tasks.cancel_scope.cancel()
