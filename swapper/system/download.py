"""Fetching a large file, so that an interruption loses nothing and damage is noticed. It blocks."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import socksio

from swapper.config.units import MIB, format_size
from swapper.errors import CommandError, printable
from swapper.system import proxies
from swapper.system.storage import nearest_visible

SPARE_DISK = 64 * MIB
RETRY_PAUSES = (0.5, 2, 5)  # in a row without progress
TIMEOUT = 30


@dataclass(frozen=True)
class Download:
    url: str
    part: Path  # where it grows
    size: int
    sha256: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def done(self) -> int:
        return self.part.stat().st_size if self.part.exists() else 0

    def run(self, on_progress: Callable[[int], None]) -> None:
        """`on_progress` hears the bytes so far, and may raise to stop it. Raises CommandError."""
        pauses = list(RETRY_PAUSES)
        before = self.done
        self.part.touch()
        while self.done < self.size:
            try:
                self._fetch_rest(on_progress)
                cause = "the reply ended early"
            except (httpx.TransportError, socksio.SOCKSError) as error:
                cause = explain_failure(error)
            pauses = list(RETRY_PAUSES) if self.done > before else pauses
            before = self.done
            if self.done < self.size and not pauses:
                raise CommandError(f"The download broke off: {cause}. Run it again to go on.")
            time.sleep(pauses.pop(0) if self.done < self.size else 0)
        on_progress(self.size)
        with self.part.open("rb") as file:
            digest = self.sha256 and hashlib.file_digest(file, "sha256").hexdigest()
        if self.done != self.size or digest != self.sha256:
            self.part.unlink()
            name = self.url.rpartition("/")[2]
            raise CommandError(f"{name} does not match its digest, and was deleted. Try again.")

    def _fetch_rest(self, on_progress: Callable[[int], None]) -> None:
        headers = {**self.headers, "accept-encoding": "identity"}
        headers |= {"range": f"bytes={self.done}-"} if self.done else {}
        with new_client() as client, client.stream("GET", self.url, headers=headers) as reply:
            if reply.is_server_error or reply.status_code == 429:
                raise httpx.TransportError(f"the server answered {reply.status_code}")
            if not reply.is_success:
                raise CommandError(f"{self.url} answered {reply.status_code}. Try again later.")
            with self.part.open("ab" if reply.status_code == 206 else "wb") as file:
                for chunk in reply.iter_bytes():
                    file.write(chunk)
                    on_progress(file.tell())
                    if file.tell() > self.size:
                        return


def new_client() -> httpx.Client:
    """It goes through the proxy that the environment names. Raises CommandError."""
    try:
        return httpx.Client(follow_redirects=True, timeout=TIMEOUT)
    except (ValueError, httpx.InvalidURL):
        cause = f"The proxy in {' or '.join(proxies.variables())} can't be used"
        fix = "Write it like http://host:3128 or socks5h://host:1080"
        raise CommandError(f"{cause}. {fix}.") from None


def explain_failure(error: Exception) -> str:
    """Why a request failed. A proxy is named only by its variable, as it may hold a password."""
    cause = printable(str(error).partition("\n")[0]) or type(error).__name__
    may_be_proxy = isinstance(error, httpx.ConnectError | httpx.ProxyError | socksio.SOCKSError)
    if may_be_proxy and proxies.variables():
        return f"{cause} (check the proxy in {' or '.join(proxies.variables())})"
    return cause


def check_room(folder: Path, size: int, variable: str) -> None:
    """Raises CommandError. `variable` is the one that moves the folder."""
    existing = nearest_visible(Path(os.path.realpath(folder)))
    if size and size + SPARE_DISK > (free := shutil.disk_usage(existing).free):
        cause = f"This needs {format_size(size)}, and {folder} has only {format_size(free)} free"
        raise CommandError(f"{cause}. Free some space, or set {variable} to a larger disk.")
