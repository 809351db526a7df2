"""Bringing a model with `preload: idle` back, once its memory has been free for a while."""

import math

import anyio

from swapper.runtime.models.managed import ManagedModel, Models
from swapper.runtime.services import Services
from swapper.runtime.turns import Turns
from swapper.scheduling import messages

FREE_FOR = 30.0
INTERVAL = 1.0


class Preloader:
    def __init__(self, services: Services, models: Models, turns: Turns) -> None:
        self._services = services
        self._models = models
        self._turns = turns
        # Since when each one's memory has been free. At the start there is nobody to wait for.
        self._free_since = dict.fromkeys(self._wanted(), -math.inf)

    def _wanted(self) -> list[str]:
        return [model.id for model in self._services.config.models.values() if model.preload]

    async def run(self) -> None:
        while True:
            await anyio.sleep(INTERVAL)
            if any(map(self._turns.scheduler.can_start, self._wanted())):
                # Another program may have come or gone.
                await self._services.accountant.refresh(max_age=INTERVAL)
            for name in self._wanted():
                if name in self._services.config.models:  # a reload may have taken it meanwhile
                    await self._consider(self._models[name])

    async def _consider(self, model: ManagedModel) -> None:
        scheduler = self._turns.scheduler
        name = model.name
        if scheduler.can_start(name) and name not in scheduler.waits:
            budget = self._services.accountant.budget
            self._turns.dispatch(messages.Assessed(name, model.need, budget))
        if not scheduler.may_preload(name):
            self._free_since.pop(name, None)
            return
        now = self._services.clock.now()
        if now - self._free_since.setdefault(name, now) >= FREE_FOR:
            await self._turns.assess(name)
            self._turns.dispatch(messages.PreloadAsked(name))
            del self._free_since[name]
