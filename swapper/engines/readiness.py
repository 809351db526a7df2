"""Waiting until a child answers."""

import time

import anyio
import httpx

from swapper.system.transport import health


def local_forms(url: str) -> list[str]:
    """`localhost` costs a lookup in a thread for every request, so find out once what it means."""
    parsed = httpx.URL(url)
    if parsed.host != "localhost" or parsed.scheme != "http":
        return [url]
    return [str(parsed.copy_with(host=host)).rstrip("/") for host in ("127.0.0.1", "::1")]


class Readiness:
    """Polling slows the load that it waits for, so it backs off. Output cuts a pause short."""

    def __init__(self) -> None:
        self._hint = anyio.Event()

    def look_now(self) -> None:
        self._hint.set()

    async def wait(self, url: str, path: str | None, auth: dict[str, str] | None = None) -> str:
        """Returns the form of the address that answered."""
        candidates, began = local_forms(url), time.monotonic()
        while path is not None:
            self._hint = anyio.Event()
            for candidate in candidates:
                status = await health(candidate + path, timeout=10, auth=auth)
                if status == 200:
                    return candidate
                if status is not None:
                    candidates = [candidate]
                    break
            pause = min(0.1, max(0.01, (time.monotonic() - began) / 4))
            with anyio.move_on_after(pause):
                await self._hint.wait()
        return url
