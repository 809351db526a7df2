"""Doing a swap's slow reading early: weights during a drain, and snapshots during a load."""

import itertools

import anyio
from anyio.to_thread import run_sync

from swapper.config.types import Model
from swapper.engines import engine_for
from swapper.memory.budget import capacity
from swapper.runtime.calls import OpenCalls
from swapper.runtime.models.managed import Models
from swapper.runtime.services import Services
from swapper.system import host, page_cache

GUESS_DELAY = 1.0  # so that the model which has just loaded gets under way first
CHECKED_AHEAD = 4  # snapshots; llama-server's usual number of slots


class Prefetcher:
    def __init__(self, services: Services, models: Models, calls: OpenCalls) -> None:
        self._services = services
        self._models = models
        self._calls = calls
        self._last_started: str | None = None
        self._followers: dict[str, str] = {}  # which model was started next, the last time
        self._reading: str | None = None
        self._is_stopped = False

    def note_swap_to(self, name: str) -> None:
        """Other models have begun to make way for this one."""
        self._read_weights(self._models[name].as_run)
        self._check_snapshots(name)

    def note_start(self, name: str) -> None:
        if self._last_started is not None and self._last_started != name:
            self._followers[self._last_started] = name
        self._last_started = name
        if self._reading != name:  # the disk is needed for this one now
            self._reading = None
        self._check_snapshots(name)

    def note_load(self, name: str) -> None:
        """Read the weights of the model that is likely to follow this one."""
        follower = self._followers.get(name, "")
        if follower in self._services.config.models and not self._models[follower].process:
            model = self._models[follower].as_run
            self._services.jobs.start(
                "reading weights ahead", self._guess, model, self._last_started
            )

    def stop(self) -> None:
        self._is_stopped = True

    async def _guess(self, model: Model, last_started: str | None) -> None:
        await anyio.sleep(GUESS_DELAY)
        if self._reading is None and self._last_started == last_started:
            self._read_weights(model)

    def _read_weights(self, model: Model) -> None:
        """One model at a time, and the latest asked for wins."""
        if self._reading != model.id:
            self._reading = model.id
            self._services.jobs.start("reading weights ahead", self._read, model)

    async def _read(self, model: Model) -> None:
        mapped = self._services.accountant.mapped()

        def is_wanted() -> bool:
            return self._reading == model.id and not self._is_stopped

        def read() -> None:
            paths = engine_for(model).weights()
            ram = host.read()
            # Running models' mapped weights count as free, but pushing them out would stall them.
            if page_cache.size_of(paths) <= capacity(ram) - ram.used - mapped:
                page_cache.warm(paths, is_wanted)

        try:
            await run_sync(read)
        finally:
            if self._reading == model.id:
                self._reading = None

    def _check_snapshots(self, name: str) -> None:
        model = self._models[name]
        waiting = (call for call in self._calls if call.model == name and call.conversation)
        for call in itertools.islice(waiting, CHECKED_AHEAD):
            assert call.conversation
            model.history.cache.expect(model.as_run, call.owner, call.conversation.prompt)
