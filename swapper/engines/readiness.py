"""Waiting until a server that has just been started answers."""

import anyio
import httpx

from swapper.engines.access import bearer
from swapper.engines.base import Start
from swapper.engines.launch import Launch
from swapper.system.machine import Machine

QUIET_PAUSE = 0.5  # seconds between looks at a server that is expected to say when it has loaded


def local_forms(url: str) -> list[str]:
    """`localhost` costs a lookup in a thread for every request, so find out once what it means."""
    parsed = httpx.URL(url)
    if parsed.host != "localhost" or parsed.scheme != "http":
        return [url]
    return [str(parsed.copy_with(host=host)).rstrip("/") for host in ("127.0.0.1", "::1")]


class Readiness:
    """Polling slows the load that it waits for, so it backs off. Output cuts a pause short."""

    def __init__(self, machine: Machine, start: Start | None = None) -> None:
        """`start` hears the server's output, which may spare the polls."""
        self._machine = machine
        self._start = start
        self._hint = anyio.Event()

    def look_now(self) -> None:
        self._hint.set()

    async def wait(self, launch: Launch) -> str:
        """Wait until the server is healthy. Returns the form of its address that answered."""
        clock = self._machine.clock
        began = clock.now()
        candidates = local_forms(launch.url)
        start = self._start
        while launch.health_path is not None:
            if start and start.will_announce_load():
                await self._pause(QUIET_PAUSE)
            announced = start.announced_url() if start else None
            if announced and announced in candidates:
                return announced
            self._hint = anyio.Event()
            for candidate in candidates:
                url = candidate + launch.health_path
                status = await self._machine.status_of(url, 10, bearer(launch.key))
                if status == 200:
                    return candidate
                if status is not None:
                    candidates = [candidate]
                    break
            await self._pause(min(0.1, max(0.01, (clock.now() - began) / 4)))
        return launch.url

    async def _pause(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await self._hint.wait()
