"""Fetching a large file, so that an interruption loses nothing and damage is noticed. It blocks."""

import os
import shutil
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import socksio
import truststore

from swapper.config.units import GIB, MIB, format_size
from swapper.errors import CommandError, printable
from swapper.system import presence, proxies
from swapper.system.file_system import patiently
from swapper.system.hashing import sha256_of
from swapper.system.retries import OnWait, Retries, check_reply, unheard
from swapper.system.storage import nearest_visible

SPARE_DISK = 64 * MIB
LONGEST_RANGE = 2 * GIB  # Hugging Face refuses to send its largest files in one reply
TIMEOUT = 30
_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
_FAILURES = (httpx.HTTPError, socksio.SOCKSError)


@dataclass(frozen=True)
class Download:
    url: str
    part: Path  # where it grows
    size: int
    sha256: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def done(self) -> int:
        return self.part.stat().st_size if presence.exists(self.part) else 0

    def run(self, on_progress: Callable[[int], None], on_wait: OnWait = unheard) -> None:
        """`on_progress` hears the bytes so far, and may raise to stop it. Raises CommandError."""
        self.part.touch()
        retries = Retries(on_wait, lambda: on_progress(self.done))
        furthest = self.done
        with new_client() as client:
            while self.done < self.size:
                failure = None
                try:
                    self._fetch_range(client, on_progress)
                except _FAILURES as error:
                    failure = error
                if self.done > furthest:
                    furthest = self.done
                    retries.note_progress()
                if failure and self.done < self.size and not retries.wait_after(failure):
                    cause = explain_failure(failure)
                    raise CommandError(f"The download broke off: {cause}. Run it again to go on.")
        on_progress(self.size)
        digest = self.sha256 and patiently(lambda: sha256_of(self.part))
        if self.done != self.size or digest != self.sha256:
            patiently(self.part.unlink)
            name = self.url.rpartition("/")[2]
            raise CommandError(f"{name} does not match its digest, and was deleted. Try again.")

    def _fetch_range(self, client: httpx.Client, on_progress: Callable[[int], None]) -> None:
        start = self.done
        end = min(start + LONGEST_RANGE, self.size)
        headers = {**self.headers, "accept-encoding": "identity"}
        if end - start < self.size:
            headers["range"] = f"bytes={start}-{end - 1}"
        with client.stream("GET", self.url, headers=headers) as reply:
            check_reply(reply)
            is_range = reply.status_code == 206
            sent_range = reply.headers.get("content-range", "")
            if is_range and not sent_range.startswith(f"bytes {start}-"):
                raise httpx.TransportError("the server sent another part than was asked for")
            with patiently(lambda: self.part.open("ab" if is_range else "wb")) as file:
                for chunk in reply.iter_bytes():
                    file.write(chunk)
                    on_progress(file.tell())
                    if file.tell() > self.size:
                        return
        if self.done < end or not (is_range or self.done == self.size):
            raise httpx.TransportError("the reply ended early")


def fetch(url: str, on_wait: OnWait = unheard) -> bytes:
    """A small file, or an API's answer. Raises CommandError, whose text is only the cause."""
    retries = Retries(on_wait)
    with new_client() as client:
        while True:
            try:
                reply = client.get(url)
                check_reply(reply)
                return reply.content
            except (*_FAILURES, httpx.InvalidURL) as error:
                # Without a network, a quick error is worth more than another try.
                if not (isinstance(error, httpx.HTTPStatusError) and retries.wait_after(error)):
                    raise CommandError(explain_failure(error)) from None


def new_client() -> httpx.Client:
    """It goes through the proxy that the environment names. Raises CommandError."""
    try:
        return httpx.Client(follow_redirects=True, timeout=TIMEOUT, verify=_trusted())
    except (ValueError, httpx.InvalidURL):
        cause = f"The proxy in {' or '.join(proxies.variables())} can't be used"
        fix = "Write it like http://host:3128 or socks5h://host:1080"
        raise CommandError(f"{cause}. {fix}.") from None


def _trusted() -> ssl.SSLContext:
    """The certificates that a variable names, or else the system's, as with huggingface_hub."""
    if not any(map(os.environ.get, _CERTIFICATE_VARIABLES)):
        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        return httpx.create_ssl_context()
    except OSError:
        cause = "SSL_CERT_FILE names no readable file of certificates"
        raise CommandError(f"{cause}. Correct it, or unset it to use the system's.") from None


def explain_failure(error: Exception) -> str:
    """Why a request failed. A proxy is named only by its variable, as it may hold a password."""
    cause = printable(str(error).partition("\n")[0]) or type(error).__name__
    if _is_about_a_certificate(error):
        fix = "add the authority that signed it to the system's, or name that in SSL_CERT_FILE"
        return f"{cause} (if you trust the server, {fix})"
    may_be_proxy = isinstance(error, httpx.ConnectError | httpx.ProxyError | socksio.SOCKSError)
    if may_be_proxy and proxies.variables():
        return f"{cause} (check the proxy in {' or '.join(proxies.variables())})"
    return cause


def _is_about_a_certificate(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


def check_room(folder: Path, size: int, variable: str) -> None:
    """Raises CommandError. `variable` is the one that moves the folder."""
    existing = nearest_visible(Path(os.path.realpath(folder)))
    if size and size + SPARE_DISK > (free := shutil.disk_usage(existing).free):
        cause = f"This needs {format_size(size)}, and {folder} has only {format_size(free)} free"
        raise CommandError(f"{cause}. Free some space, or set {variable} to a larger disk.")
