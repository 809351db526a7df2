"""Work in the background, in which a fault costs that job and never the service."""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from anyio.abc import TaskGroup

from swapper.telemetry.events import Events

Job = Callable[..., Awaitable[Any]]
PAUSE_AFTER_FAULT = 1.0


class Jobs:
    def __init__(self, tasks: TaskGroup, events: Events) -> None:
        self._tasks = tasks
        self.events = events

    def start(self, name: str, job: Job, *args: Any) -> None:
        """Run the job once. `name` completes the words "a fault in"."""
        self._tasks.start_soon(self._once, name, job, args)

    def keep_running(self, name: str, job: Job, *args: Any) -> None:
        """Run a loop, and start it again after each fault."""
        self._tasks.start_soon(self._until_done, name, job, args)

    async def _once(self, name: str, job: Job, args: tuple[Any, ...]) -> bool:
        with self.events.containing_faults(name):
            await job(*args)
            return True
        return False

    async def _until_done(self, name: str, job: Job, args: tuple[Any, ...]) -> None:
        while not await self._once(name, job, args):
            await anyio.sleep(PAUSE_AFTER_FAULT)
