"""What an operator can have done. Each command raises Refusal where it can't be carried out."""

from dataclasses import asdict, replace
from functools import partial

import anyio

from swapper.cache.slots.messages import Closed
from swapper.config.types import Config, Model
from swapper.engines.base import Size
from swapper.errors import Refusal, shutting_down
from swapper.memory.fit_warnings import fit_warnings
from swapper.runtime import sessions
from swapper.runtime.calls import LOAD, Call
from swapper.runtime.chat_page import ChatPage
from swapper.runtime.core import Core
from swapper.runtime.leases import Requests
from swapper.runtime.sizing import Sizing, check_fit
from swapper.scheduling import messages


class Commands:
    def __init__(self, core: Core, requests: Requests) -> None:
        self._core, self._requests = core, requests
        self.chat_page = ChatPage(core.services).get
        self.forget = partial(sessions.forget, core, requests)
        self.withhold = partial(sessions.withhold, core)
        self.export_snapshot = partial(sessions.export_snapshot, core)
        self.import_snapshot = partial(sessions.import_snapshot, core)

    async def load(self, model: Model, ttl: float | None = None, owner: str = "") -> None:
        """Wait in line like any request, until the model is ready."""
        call, waiting, refusals = Call(model.id, LOAD, owner, ttl=ttl), anyio.CancelScope(), []

        def interrupt(refusal: Refusal) -> None:
            refusals.append(refusal)
            waiting.cancel()

        with self._requests.track(call, interrupt, publish=False), waiting:
            async with self._requests.lease(call):
                pass
        if refusals:
            raise refusals[0]

    async def resize(self, model: Model, size: Size, *, reset: bool) -> None:
        """Restart at this size after a drain. If that doesn't work, the old one comes back."""
        history = self._core.histories[model.id]
        before, given = history.sizing, {k: n for k, n in asdict(size).items() if n is not None}
        sizing = Sizing(size if reset else replace(before.asked, **given))
        if sizing.applied_to(model) == before.applied_to(model):
            await self.load(model)
            return
        await check_fit(sizing.applied_to(model), model, self._core.accountant)
        history.sizing, history.previous_sizing, history.resize_failure = sizing, before, ""
        self._core.restart(model.id, "it is being resized")
        await self.load(model)
        if failure := history.resize_failure:
            raise Refusal("model_failed", f"{failure} It is back at its earlier size.")

    async def unload(self, name: str | None = None) -> None:
        """Wait until its running replies have finished and it has stopped. By default, all."""
        refusal = Refusal("cancelled", "The model was unloaded before it had loaded.")
        for number, call in list(self._core.calls.items()):
            if call.route == LOAD and name in (None, call.model) and not call.is_running:
                self._requests.interrupt(number, refusal)
        instances = [i for other, i in self._core.instances.items() if name in (None, other)]
        defaults = [m.id for m in self._core.config.models.values() if m.preload]
        for other in dict.fromkeys([*self._core.instances, *defaults]):
            if name in (None, other):  # a default that isn't loaded is kept from returning
                self._core.dispatch(messages.UnloadAsked(other, "an unload was asked for"))
        for instance in instances:
            await instance.gone.wait()

    async def pause(self, seconds: float | None) -> str:
        """Returns once all memory is free, with a warning if a restart would end the pause."""
        core = self._core
        core.pauses.begin(seconds)
        self._turn_away(core.pauses.refusal())
        stopping = list(core.instances.values())
        warning = await core.pauses.store()
        for instance in stopping:
            await instance.gone.wait()
        await core.store.flush()
        return warning

    async def resume(self) -> str:
        self._core.pauses.end()
        return await self._core.pauses.store()

    def _turn_away(self, refusal: Refusal) -> None:
        """Those that have their model's turn, and still wait for a slot."""
        for instance in self._core.instances.values():
            if instance.pool:
                instance.pool.tell(Closed(refusal))

    def set_slot_tags(self, model: Model, slot: int, tags: list[str] | None) -> list[str]:
        """None goes back to the config's. Returns those that the slot has now."""
        history = self._core.histories[model.id]
        if (found := history.capabilities) and slot >= found.slots:
            message = f'"{model.id}" has slots 0 to {found.slots - 1}, and no slot {slot}.'
            raise Refusal("not_found", message)
        history.slot_tags.pop(slot, None)
        if tags is not None:
            history.slot_tags[slot] = frozenset(tags)
        if instance := self._core.instances.get(model.id):
            instance.update(instance.model)
        return sorted(history.tags_of(model, slot))

    def reconfigure(self, config: Config) -> list[str]:
        """A new budget unloads what no longer fits even alone. Returns the warnings of that."""
        core, warnings, has_new_budget = self._core, [], config.budget != self._core.config.budget
        core.reconfigure(config)
        for name in config.models if has_new_budget else ():
            for warning in fit_warnings([core.as_run(name)], core.accountant):
                warnings.append(warning)
                core.restart(name, "the budget no longer holds it")
        return warnings

    async def estimate_memory(self) -> None:
        await self._core.accountant.survey(self._core.config.models.values())

    async def shut_down(self) -> None:
        """Turn away whoever waits, let running replies finish, save, and stop every model."""
        core = self._core
        core.dispatch(messages.ShutdownBegan())
        self._turn_away(shutting_down())
        with anyio.move_on_after(core.config.shutdown_timeout):
            await self._all_stopped()
            while core.calls:  # those to peers, and last bytes to slow clients
                await anyio.sleep(0.02)
        self._interrupt_all()
        await self._all_stopped()
        core.has_shut_down = True

    def hurry(self) -> None:
        """Cut the running replies, and don't wait long for any model to save or to stop."""
        self._interrupt_all()
        for instance in self._core.instances.values():
            instance.hurry()

    def _interrupt_all(self) -> None:
        message = "swapper shut down before this reply was finished. See shutdownTimeout."
        for number in list(self._core.calls):
            self._requests.interrupt(number, Refusal("shutting_down", message))
        for instance in self._core.instances.values():
            instance.abandon_jobs()

    async def _all_stopped(self) -> None:
        for instance in list(self._core.instances.values()):
            await instance.gone.wait()
