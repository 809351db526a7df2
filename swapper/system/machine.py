"""The one seam to the machine: starting servers, sending requests, and reading the clock.

The runtime is given a `Machine`, and hands it to whatever needs one. A test can give it a fake.
Timers use the event loop's own time, which such a test replaces too.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Container, Iterator
from pathlib import Path
from typing import Protocol

import anyio
import httpx

from swapper.system import ports, transport
from swapper.system.clock import Clock
from swapper.system.process import Command, ProcessGroup, Watchdog


class Process(Protocol):
    """A started command, with all the processes that it has started in turn."""

    pid: int

    @property
    def exit_code(self) -> int | None: ...

    async def wait(self) -> int: ...

    def output(self) -> AsyncIterator[str]:
        """Whole lines, one or more at a time, until the output ends."""

    async def discard_output(self) -> None:
        """Output that nobody reads would block the process."""

    async def stop(self, grace: float | None = None, *, patience: float = 0) -> None:
        """Ask it to end, kill it after `grace`, and return once it has ended."""

    async def close(self) -> None:
        """Kill whatever is left of it."""


class Machine(ABC):
    clock: Clock

    @abstractmethod
    async def spawn(self, command: Command) -> Process:
        """The process won't outlive swapper. Raises OSError if the program can't be run."""

    @abstractmethod
    def remove_at_exit(self, folder: Path) -> None:
        """Have a folder of snapshots in RAM removed, however swapper ends."""

    @abstractmethod
    def keep_guard(self) -> None:
        """Mend what cleans up after swapper, if that has died. It is called now and then."""

    @abstractmethod
    def is_listening(self, port: int) -> bool:
        """Whether any program listens on this port of the loopback address."""

    @abstractmethod
    def choose_port(self, preferred: int, taken: Container[int], reserved: Container[int]) -> int:
        """The preferred port if it is free, else the next that is neither taken nor reserved."""

    @abstractmethod
    async def send(self, request: httpx.Request) -> httpx.Response:
        """The response's body has yet to be read. Raises httpx.HTTPError."""

    async def fetch(self, request: httpx.Request) -> httpx.Response:
        """As `send`, with the whole body read."""
        async with contextlib.aclosing(await self.send(request)) as response:
            await response.aread()
        return response

    async def status_of(
        self, url: str, timeout: float, headers: dict[str, str] | None = None
    ) -> int | None:
        """The status with which a GET is answered, or None if it isn't."""
        reply = await self.reply_to(url, timeout, headers)
        return None if reply is None else reply.status_code

    async def reply_to(
        self, url: str, timeout: float, headers: dict[str, str] | None = None
    ) -> httpx.Response | None:
        """The whole reply to a GET, or None if there is none in time."""
        with anyio.move_on_after(timeout), contextlib.suppress(httpx.HTTPError, httpx.InvalidURL):
            return await self.fetch(httpx.Request("GET", url, headers=headers))
        return None


class ThisMachine(Machine):
    def __init__(self, watchdog: Watchdog) -> None:
        self.clock = Clock()
        self._watchdog = watchdog

    @classmethod
    @contextlib.contextmanager
    def guarded(cls) -> Iterator["ThisMachine"]:
        """With a watchdog process, which cleans up if swapper is killed."""
        with contextlib.closing(Watchdog()) as watchdog:
            yield cls(watchdog)

    async def spawn(self, command: Command) -> Process:
        return await ProcessGroup.spawn(command, self._watchdog)

    def remove_at_exit(self, folder: Path) -> None:
        self._watchdog.watch_folder(folder)

    def keep_guard(self) -> None:
        self._watchdog.revive()

    def is_listening(self, port: int) -> bool:
        return ports.is_listening(port)

    def choose_port(self, preferred: int, taken: Container[int], reserved: Container[int]) -> int:
        return ports.choose_port(preferred, taken, reserved)

    async def send(self, request: httpx.Request) -> httpx.Response:
        return await transport.send(request)
