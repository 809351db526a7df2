"""Waiting until a server that has just been started answers."""

import contextlib
from collections.abc import Callable

import anyio
import httpx
import msgspec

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


class _NotReady(msgspec.Struct):
    progress: float


def _progress_in(reply: httpx.Response) -> float | None:
    """How far a server says that it has got, in llama-swap's form of a health check's reply."""
    with contextlib.suppress(ValueError, RecursionError):
        return msgspec.json.decode(reply.content, type=_NotReady).progress
    return None


class Readiness:
    """Polling slows the load that it waits for, so it backs off. Output cuts a pause short."""

    def __init__(self, machine: Machine, start: Start | None = None) -> None:
        """`start` hears the server's output, which may spare the polls."""
        self._machine = machine
        self._start = start
        self._hint = anyio.Event()

    def look_now(self) -> None:
        self._hint.set()

    async def wait(self, launch: Launch, on_progress: Callable[[], None] = lambda: None) -> str:
        """Wait until the server is healthy. Returns the form of its address that answered.

        `on_progress` is called whenever the server reports a progress that has changed.
        """
        progress = None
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
                reply = await self._machine.reply_to(url, 10, bearer(launch.key))
                if reply is None:
                    continue
                if reply.status_code == 200:
                    return candidate
                reported = _progress_in(reply)
                if reported not in (None, progress):
                    progress = reported
                    on_progress()
                candidates = [candidate]
                break
            await self._pause(min(0.1, max(0.01, (clock.now() - began) / 4)))
        return launch.url

    async def _pause(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await self._hint.wait()
