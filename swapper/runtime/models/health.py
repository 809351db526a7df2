"""Telling a server that hangs from one that is only busy."""

import anyio

from swapper.engines.base import Server
from swapper.runtime.models.use import Use
from swapper.runtime.services import Services
from swapper.system import descriptors

HEALTH_PATIENCE = 30


def patience_for_calls(stall_timeout: float) -> float | None:
    """How long swapper's own calls to a server may take."""
    return max(stall_timeout, HEALTH_PATIENCE) if stall_timeout else None


async def wait_until_hung(server: Server, path: str, use: Use, services: Services) -> None:
    """A server with capabilities answers while it works. Any other may be silent meanwhile."""
    healthy_at = services.clock.now()
    while stall_timeout := services.config.stall_timeout:
        patience = min(stall_timeout, HEALTH_PATIENCE)
        await anyio.sleep(patience / 4)
        status = await server.machine.status_of(server.url + path, patience / 2, server.access.auth)
        if use.is_busy and not server.capabilities:
            patience = stall_timeout
        is_our_fault = status is None and not descriptors.are_spare()
        if status == 200 or is_our_fault or (status is not None and use.is_busy):
            healthy_at = services.clock.now()
        elif services.clock.now() - healthy_at > patience:
            return
    await anyio.sleep_forever()
