"""Telling a server that hangs from one that is only busy."""

import time
from collections.abc import Callable

import anyio

from swapper.engines.base import Server
from swapper.runtime.services import Services
from swapper.system import descriptors
from swapper.system.transport import health

HEALTH_PATIENCE = 30


async def wait_until_hung(
    server: Server, path: str, services: Services, is_busy: Callable[[], bool]
) -> None:
    """A server with capabilities answers while it works. Any other may be silent meanwhile."""
    healthy_at = time.monotonic()
    while stall_timeout := services.config.stall_timeout:
        patience = min(stall_timeout, HEALTH_PATIENCE)
        await anyio.sleep(patience / 4)
        status = await health(server.url + path, patience / 2, server.access.auth)
        if is_busy() and not server.capabilities:
            patience = stall_timeout
        is_our_fault = status is None and not descriptors.are_spare()
        if status == 200 or is_our_fault or (status is not None and is_busy()):
            healthy_at = time.monotonic()
        elif time.monotonic() - healthy_at > patience:
            return
    await anyio.sleep_forever()
