"""The use that requests make of one process, and measuring its memory while they do."""

import contextlib
from collections.abc import Callable, Iterator

import anyio
import httpx
from anyio.to_thread import run_sync

from swapper.engines.base import Engine, Server
from swapper.memory.accountant import Accountant
from swapper.scheduling import messages
from swapper.system.devices import Memory

MEASURING_INTERVAL = 1.0

Report = Callable[[messages.Event], None]  # to the scheduler


class Use:
    def __init__(self) -> None:
        self.owners: set[str] = set()  # whose prompts the process has seen
        self.has_served = False
        self.is_held = False  # someone has asked for the model to be loaded
        self._leases = 0
        self._leased = anyio.Event()

    @property
    def is_busy(self) -> bool:
        return self._leases > 0

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        self.has_served = True
        with self.working():
            yield

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """For a request, or ahead of one."""
        self._leases += 1
        self._leased.set()
        try:
            yield
        finally:
            self._leases -= 1

    def next_lease(self) -> anyio.Event:
        """It is set when a request is next given the process."""
        self._leased = anyio.Event()
        return self._leased


class Measurer:
    def __init__(
        self,
        engine: Engine,
        server: Server,
        accountant: Accountant,
        report: Report,
        load_seconds: float,
    ) -> None:
        self._model = engine.model
        # Where the server listens, if it may be outside the processes that swapper has started.
        self._port = None if engine.runs_here else httpx.URL(server.url).port
        # Set until it has been checked whether this llama-server leaves a GPU idle.
        self._unchecked = server.capabilities
        self._accountant = accountant
        self._report = report
        self._load_seconds = load_seconds
        self._reported: Memory | None = None

    async def measure(self, *, quickly: bool = False) -> None:
        accountant = self._accountant
        need = await accountant.measure(
            self._model, self._port, self._load_seconds, quickly=quickly
        )
        if need is not None and need != self._reported:
            self._reported = need
            self._report(messages.Measured(self._model.id, need, accountant.budget))

    async def keep_measuring(self, use: Use, works_unasked: bool) -> None:
        """While it is used: llama.cpp reserves its buffers again when its graph changes.

        A server `works_unasked` if its jobs may outlive their requests.
        """
        self._reported = None  # after a park, the scheduler counts something else for it
        await self._check_use_of_gpu()
        while True:
            await anyio.sleep(MEASURING_INTERVAL)
            was_busy = use.is_busy
            next_lease = use.next_lease()
            await self.measure()
            if not (was_busy or works_unasked):
                await next_lease.wait()

    async def _check_use_of_gpu(self) -> None:
        """It is done here, in the background, so that no request waits for it."""
        found = self._unchecked
        self._unchecked = None
        if found:
            meter = self._accountant.meter_of(self._model.id)
            await self._accountant.idle_gpus.check(self._model, found.fingerprint, meter)

    async def measure_before_stop(self) -> None:
        """This also tells by how much each GPU's use must fall afterwards."""
        meter = self._accountant.meter_of(self._model.id)
        if meter.is_parked:  # which says nothing of what it needs
            await run_sync(lambda: meter.sample(None, quickly=True))
        else:
            await self.measure(quickly=True)
