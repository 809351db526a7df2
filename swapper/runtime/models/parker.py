"""Parking one running server and waking it, with a look at what it really gives back."""

import contextlib
from collections.abc import Iterator

import anyio
from anyio.to_thread import run_sync

from swapper.config.units import GIB, format_size
from swapper.engines.base import Server
from swapper.engines.capabilities import EngineError
from swapper.engines.parking import Parking
from swapper.memory.budget import capacity
from swapper.memory.meter import NOISE
from swapper.runtime.services import Services
from swapper.system import host
from swapper.system.devices import HOST, Memory

CONTEXT_SIZE = GIB  # about what a driver's context keeps on a GPU
# Seconds for the memory to show as free.
LATE_DRIVER = 1.0
LATE_SERVER = 30.0


class Parker:
    def __init__(self, parking: Parking, server: Server, services: Services) -> None:
        self._parking = parking
        self._server = server
        self._services = services
        self._name = parking.model.id
        self._meter = services.accountant.meter_of(self._name)
        self.remains: Memory | None = None  # a guess until it has parked; None if it can't
        self._jobs_deadline = anyio.CancelScope()

    async def prepare(self, need: Memory | None) -> None:
        """Find out, once it has loaded, whether it can park and what it would then hold."""
        with anyio.move_on_after(self._services.config.health_check_timeout):
            if why_not := await self._parking.why_not(self._server):
                self._services.events.warn(f'"{self._name}" can\'t be parked, as {why_not}.')
                return
            held = self._meter.held
            on_gpus = _on_gpus(held) or _on_gpus(need or {})
            moved = await run_sync(self._parking.ram_when_parked, on_gpus)
            self.remains = {HOST: held.get(HOST, 0) + moved} if moved else {}

    async def finish_jobs(self) -> None:
        """Wait for its jobs. Like replies, they have no deadline but a shutdown's."""
        scope = self._jobs_deadline = anyio.CancelScope(deadline=self._jobs_deadline.deadline)
        with scope, contextlib.suppress(EngineError):
            await self._parking.finish_jobs(self._server)

    def abandon_jobs(self) -> None:
        self._jobs_deadline.deadline = anyio.current_time()

    async def park(self) -> Memory:
        """Returns what it still holds. Raises EngineError."""
        await self._services.caches.give_way()
        before = await run_sync(lambda: self._meter.sample(None, quickly=False))
        ram = host.read()
        moved = (self.remains or {}).get(HOST, 0) - before.get(HOST, 0)
        if _on_gpus(before) and moved > capacity(ram) - ram.used:
            raise EngineError(f"it would move {format_size(moved)} to RAM, and less is free")
        await run_sync(self._meter.note_parking)
        self._services.accountant.note_change(self._name)
        with self._in_time():
            await self._parking.park(self._server)
        self.remains = await self._settled(before)
        return self.remains

    async def wake(self) -> None:
        """Raises EngineError."""
        self._services.accountant.note_change(self._name)
        self._meter.note_waking()
        with self._in_time():
            await self._parking.wake(self._server)

    @contextlib.contextmanager
    def _in_time(self) -> Iterator[None]:
        with anyio.move_on_after(timeout := self._services.config.health_check_timeout):
            yield
            return
        raise EngineError(f"it took longer than healthCheckTimeout, {timeout:g} s")

    async def _settled(self, before: Memory) -> Memory:
        """Wait until its memory has stopped falling. Raises EngineError if it keeps most of it."""

        def size(held: Memory) -> int:
            return _on_gpus(held) if _on_gpus(before) else held.get(HOST, 0)

        last = whole = size(before)
        is_slow = self._parking.frees_later and whole > CONTEXT_SIZE
        deadline = self._services.clock.now() + (LATE_SERVER if is_slow else LATE_DRIVER)
        while True:
            held = await run_sync(self._meter.sample_parked)
            has_settled = size(held) <= max(whole // 2, 2 * NOISE) and last - size(held) < NOISE
            if has_settled or self._services.clock.now() > deadline:
                break
            last = size(held)
            await anyio.sleep(0.2 if self._parking.frees_later else 0.02)
        if size(held) > max(whole // 2, CONTEXT_SIZE):
            raise EngineError(f"it still holds {format_size(size(held))} of {format_size(whole)}")
        return held


def _on_gpus(memory: Memory) -> int:
    return sum(size for device, size in memory.items() if device != HOST)
