"""Bringing a model with `preload: idle` back, once its memory has been free for a while."""

import math
import time
from collections.abc import Awaitable, Callable

import anyio

from swapper.config.types import Model
from swapper.runtime.services import Services
from swapper.scheduling import messages
from swapper.scheduling.scheduler import Scheduler

FREE_FOR = 30.0
INTERVAL = 1.0


async def keep_preloading(
    services: Services,
    scheduler: Scheduler,
    as_run: Callable[[str], Model],
    assess: Callable[[str], Awaitable[None]],
) -> None:
    accountant = services.accountant

    def wanted() -> list[str]:
        return [model.id for model in services.config.models.values() if model.preload]

    free_since = dict.fromkeys(wanted(), -math.inf)  # at the start there is nobody to wait for
    while True:
        await anyio.sleep(INTERVAL)
        if any(map(scheduler.can_start, wanted())):
            await accountant.refresh(max_age=INTERVAL)  # another program may have come or gone
        for name in wanted():
            if name not in services.config.models:
                continue
            if scheduler.can_start(name) and name not in scheduler.waits:
                need = accountant.need(as_run(name)).memory
                services.dispatch(messages.Assessed(name, need, accountant.budget))
            if not scheduler.may_preload(name):
                free_since.pop(name, None)
            elif time.monotonic() - free_since.setdefault(name, time.monotonic()) >= FREE_FOR:
                await assess(name)
                services.dispatch(messages.PreloadAsked(name))
                del free_since[name]
