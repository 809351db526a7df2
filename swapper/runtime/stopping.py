"""Stopping a model's server, which may live outside the processes that swapper has started."""

from collections.abc import Callable

import anyio
from anyio.to_thread import run_sync

from swapper.engines.base import Engine
from swapper.system.ports import is_listening, is_listening_in
from swapper.system.process import Child, family_of

SLOW_STOP = 120  # seconds for a server that no signal reaches; it holds its memory meanwhile


async def stop(
    child: Child, engine: Engine, port: int | None, grace: float | None, warn: Callable[[str], None]
) -> None:
    """Killing a container's client, or its `cmdStop`, would only hide that it is still there."""

    def is_elsewhere() -> bool:
        if engine.may_be_in_container():
            return True
        return bool(port and is_listening(port) and not is_listening_in(family_of(child.pid), port))

    model = engine.model
    if engine.runs_here or not await run_sync(is_elsewhere):
        return await child.stop(grace)
    await child.stop(grace, patience=SLOW_STOP if model.cmd_stop else 0)
    with anyio.move_on_after(SLOW_STOP if model.cmd_stop else model.unload_timeout) as waiting:
        while port and await run_sync(is_listening, port):
            await anyio.sleep(0.05)
    if waiting.cancelled_caught:
        fix = "Give it a cmdStop that ends its server"
        warn(f'"{model.id}" has been stopped, but its port {port} is still open. {fix}.')
    return None
