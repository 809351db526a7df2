"""What an operator can have done. Each command raises Refusal where it can't be carried out."""

import anyio

from swapper.config.types import Model
from swapper.engines.base import Size
from swapper.errors import Refusal
from swapper.runtime.ahead import Ahead
from swapper.runtime.calls import LOAD, Call, OpenCalls
from swapper.runtime.models.managed import Models
from swapper.runtime.pauses import Pauses
from swapper.runtime.requests.leases import Requests
from swapper.runtime.services import Services
from swapper.runtime.turns import Turns
from swapper.scheduling import messages


class Commands:
    def __init__(
        self,
        *,
        services: Services,
        models: Models,
        turns: Turns,
        calls: OpenCalls,
        requests: Requests,
        ahead: Ahead,
        pauses: Pauses,
    ) -> None:
        self._ahead = ahead
        self._services = services
        self._models = models
        self._turns = turns
        self._calls = calls
        self._requests = requests
        self._pauses = pauses
        self.has_shut_down = False

    # One model

    async def load(self, model: Model, ttl: float | None = None, owner: str = "") -> None:
        """Wait in line like any request, until the model is ready."""
        call = Call(model.id, LOAD, self._services.clock, owner=owner, ttl=ttl)
        with self._requests.track(call, publish=False), call.interruption.scope():
            async with self._requests.lease(call):
                pass
        if call.interruption.refusal:
            raise call.interruption.refusal

    async def resize(self, model: Model, size: Size, *, reset: bool) -> None:
        """Restart at this size after a drain. If that doesn't work, the old one comes back."""
        managed = self._models[model.id]
        is_changed = await managed.try_size(size, reset=reset)
        if is_changed:
            self._turns.restart(model.id, "it is being resized")
        await self.load(model)
        if is_changed and (failure := managed.history.resize_failure):
            raise Refusal("model_failed", f"{failure} It is back at its earlier size.")

    async def unload(self, name: str | None = None) -> None:
        """Wait until its running replies have finished and it has stopped. By default, all."""

        def is_meant(model: str) -> bool:
            return name is None or model == name

        self._ahead.note_unload()
        refusal = Refusal("cancelled", "The model was unloaded before it had loaded.")
        for call in self._calls:
            if call.route == LOAD and is_meant(call.model) and not call.is_running:
                call.interruption.interrupt(refusal)
        processes = [p for p in self._turns.processes() if is_meant(p.model.id)]
        # A default that isn't loaded is kept from returning.
        defaults = [model.id for model in self._services.config.models.values() if model.preload]
        for other in filter(is_meant, dict.fromkeys([*self._turns.scheduler.turns, *defaults])):
            self._turns.dispatch(messages.UnloadAsked(other, "an unload was asked for"))
        for process in processes:
            await process.life.gone.wait()

    def set_slot_tags(self, model: Model, slot: int, tags: list[str] | None) -> list[str]:
        """None goes back to the config's. Returns those that the slot has now."""
        managed = self._models[model.id]
        managed.set_slot_tags(slot, tags)
        return sorted(managed.tags_of(slot))

    # Pausing

    async def pause(self, seconds: float | None, *, outlasts_restart: bool = True) -> str:
        """Returns once all memory is free, with a warning if it fails to outlast a restart."""
        self._pauses.begin(seconds)
        stopping = self._turns.processes()
        warning = await self._pauses.store() if outlasts_restart else ""
        for process in stopping:
            await process.life.gone.wait()
        await self._services.caches.flush()
        return warning

    async def resume(self) -> str:
        """Returns a warning if a restart would bring the pause back."""
        self._pauses.end()
        return await self._pauses.store()

    # Shutting down

    async def shut_down(self) -> None:
        """Turn away whoever waits, let running replies finish, save, and stop every model."""
        self._turns.shut_down()
        with anyio.move_on_after(self._services.config.shutdown_timeout):
            await self._all_stopped()
            while self._calls:  # those to peers, and last bytes to slow clients
                await anyio.sleep(0.02)
        self._interrupt_all()
        await self._all_stopped()
        self.has_shut_down = True

    def hurry(self) -> None:
        """Cut the running replies, and don't wait long for any model to save or to stop."""
        self._interrupt_all()
        for process in self._turns.processes():
            process.life.hurry()

    def _interrupt_all(self) -> None:
        message = "swapper shut down before this reply was finished. See shutdownTimeout."
        for call in self._calls:
            call.interruption.interrupt(Refusal("shutting_down", message))
        for process in self._turns.processes():
            process.abandon_jobs()

    async def _all_stopped(self) -> None:
        for process in self._turns.processes():
            await process.life.gone.wait()
