"""Asking a child whether it is well."""

import contextlib
import time

import anyio
import httpx

from swapper.system.transport import fetch


def local_forms(url: str) -> list[str]:
    """`localhost` costs a lookup in a thread for every request, so find out once what it means."""
    parsed = httpx.URL(url)
    if parsed.host != "localhost" or parsed.scheme != "http":
        return [url]
    return [str(parsed.copy_with(host=host)).rstrip("/") for host in ("127.0.0.1", "::1")]


async def health(url: str, timeout: float) -> int | None:
    """The status that it answers with, if it does."""
    with anyio.move_on_after(timeout), contextlib.suppress(httpx.HTTPError, httpx.InvalidURL):
        return (await fetch(httpx.Request("GET", url))).status_code
    return None


class Readiness:
    """Polling slows the load that it waits for, so it backs off. Output cuts a pause short."""

    def __init__(self) -> None:
        self._hint = anyio.Event()
        self.has_bound = False  # llama-server loads only once the port is its own

    def heard(self, lines: str) -> None:
        self.has_bound = self.has_bound or "model loaded" in lines
        if "listening" in lines or "model loaded" in lines or "running on" in lines:
            self._hint.set()

    async def wait(self, url: str, path: str | None) -> str:
        """Returns the form of the address that answered."""
        candidates, began = local_forms(url), time.monotonic()
        while path is not None:
            self._hint = anyio.Event()
            for candidate in candidates:
                status = await health(candidate + path, timeout=10)
                if status == 200:
                    return candidate
                if status is not None:
                    candidates = [candidate]
                    break
            pause = min(0.1, max(0.01, (time.monotonic() - began) / 4))
            with anyio.move_on_after(pause):
                await self._hint.wait()
        return url
