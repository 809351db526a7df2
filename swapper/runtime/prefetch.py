"""Doing a swap's slow reading early: weights during a drain, and snapshots during a load."""

import itertools
from collections.abc import Callable, Iterable

import anyio
from anyio.to_thread import run_sync

from swapper.config.types import Model
from swapper.engines import engine_for
from swapper.memory.budget import capacity
from swapper.runtime.calls import Call
from swapper.runtime.services import Services
from swapper.system import host, page_cache

GUESS_DELAY = 1.0
CHECKED_AHEAD = 4  # snapshots; llama-server's usual number of slots


class Prefetcher:
    def __init__(self, services: Services, is_closing: Callable[[], bool]) -> None:
        self._services, self._is_closing = services, is_closing
        self._last_started: str | None = None
        self.followers: dict[str, str] = {}  # who was started next, the last time
        self._reading: str | None = None

    def starting(self, name: str) -> None:
        if self._last_started not in (None, name):
            self.followers[self._last_started or ""] = name
        self._last_started = name
        if self._reading != name:  # the disk is needed for this one now
            self._reading = None

    def read_weights(self, model: Model) -> None:
        """One model at a time, and the latest asked for wins."""
        if self._reading != model.id:
            self._reading = model.id
            self._services.jobs.start("reading weights ahead", self._read_weights, model)

    def read_weights_later(self, model: Model) -> None:
        """For the likely next model, once the one that has just loaded is under way."""

        async def guess(current: str | None) -> None:
            await anyio.sleep(GUESS_DELAY)
            if self._reading is None and self._last_started == current:
                self.read_weights(model)

        self._services.jobs.start("reading weights ahead", guess, self._last_started)

    async def _read_weights(self, model: Model) -> None:
        mapped = self._services.accountant.mapped()

        def read() -> None:
            paths, ram = engine_for(model).weights(), host.read()
            # Running models' mapped weights count as free, but pushing them out would stall them.
            if page_cache.size_of(paths) <= capacity(ram) - ram.used - mapped:
                page_cache.warm(paths, lambda: self._reading == model.id and not self._is_closing())

        try:
            await run_sync(read)
        finally:
            if self._reading == model.id:
                self._reading = None

    def check_snapshots(self, model: Model, calls: Iterable[Call]) -> None:
        waiting = ((call.owner, call.conversation) for call in calls if call.model == model.id)
        prompts = ((owner, asks.prompt) for owner, asks in waiting if asks)
        for owner, prompt in itertools.islice(prompts, CHECKED_AHEAD):
            self._services.store.expect(model, owner, prompt)
