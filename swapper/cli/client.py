"""Asking a running swapper. It uses http.client, as httpx would triple a command's start-up.

For the same reason no command imports msgspec to read a reply. It reads a `_Reply` in place of a
struct of `telemetry/status.py`, and the type checker holds it to that struct's fields.
"""

import contextlib
import http.client
import json
import os
import re
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

from swapper import __version__
from swapper.errors import CommandError, printable

if TYPE_CHECKING:
    from swapper.telemetry.status import Status

DEFAULT_URL = "http://127.0.0.1:8080"
_ONLY_IN_A_CLUSTER = ("nodes", "nats_connected")
_UNREADABLE = (ValueError, LookupError, TypeError, OSError, http.client.HTTPException)


class NotRunning(CommandError):
    pass


class Refused(CommandError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _Reply(dict[str, Any]):
    """A JSON object from the server, whose fields can also be read as attributes."""

    def __init__(self, client: "Client", fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return self[name]

    def __missing__(self, name: str) -> None:
        if name not in _ONLY_IN_A_CLUSTER:
            raise self._client.explain_missing(name)


class Client:
    def __init__(self, url: str | None) -> None:
        url = url or os.environ.get("SWAPPER_URL") or DEFAULT_URL
        if re.fullmatch(r":?\d+", url):  # as --listen takes it
            url = f"127.0.0.1:{url.removeprefix(':')}"
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.key = os.environ.get("SWAPPER_API_KEY", "").strip()

    @property
    def is_local(self) -> bool:
        return re.match(r"https?://(localhost|127(\.\d+){3}|\[::1\])(:|/|$)", self.url) is not None

    def serves(self, name: str) -> bool:
        """Whether the server has the model. Asking makes it look for new ones."""
        try:
            self.ask("GET", f"/v1/models/{quote(name, safe='')}")
        except Refused as refused:
            if refused.status != 404:
                raise
            return False
        return True

    def open(
        self, method: str, path: str, body: Any = None, timeout: float | None = 10
    ) -> http.client.HTTPResponse:
        headers = {"Authorization": f"Bearer {self.key}".encode()} if self.key else {}
        try:
            url = urlsplit(self.url)
            secure = url.scheme == "https"
            connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
            connection = connect(url.hostname or "", url.port, timeout=timeout)
            data = None if body is None else json.dumps(body)
            connection.request(method, url.path + path, data, headers)
            response = connection.getresponse()
        except (ValueError, http.client.InvalidURL):
            message = f'"{self.url}" is no address. Write it like {DEFAULT_URL}.'
            raise CommandError(message) from None
        except (OSError, http.client.HTTPException) as error:
            fix = "Start one with `swapper serve`, or give its address with --url or SWAPPER_URL"
            raise NotRunning(f"No swapper answers at {self.url} ({error}). {fix}.") from None
        if response.status == 401:
            raise CommandError(f"{self.url} needs a valid API key. Put one in SWAPPER_API_KEY.")
        if response.status >= 400:
            raise self._refusal(response, is_ollamas=path.startswith("/ollama/"))
        return response

    def ask(self, method: str, path: str, body: Any = None, timeout: float | None = 10) -> Any:
        response = self.open(method, path, body, timeout)
        try:
            return json.load(response, object_hook=partial(_Reply, self))
        except _UNREADABLE:
            raise self._not_swapper() from None

    def status(self) -> "Status":
        status: Status = self.ask("GET", "/api/status")
        return status

    def explain_missing(self, field: str) -> CommandError:
        """The error for a reply that lacks a field."""
        about = self.ask("GET", "/api/version")
        if not {"version", "build_date"} <= set(about):  # Ollama has this route too
            return self._not_swapper()
        versions = f"The swapper at {self.url} is version {about.version}"
        cause = f"this command, of version {__version__}, can't read its reply (no `{field}`)"
        fix = "After an upgrade, restart the service, or `swapper serve`"
        return CommandError(printable(f"{versions}, and {cause}. {fix}."))

    def _refusal(self, response: http.client.HTTPResponse, *, is_ollamas: bool) -> CommandError:
        with contextlib.suppress(*_UNREADABLE):
            error = json.load(response)["error"]
            if is_ollamas and isinstance(error, str):
                return Refused(error, response.status)
            if isinstance(error["code"], str):  # llama-server's codes are numbers
                return Refused(error["message"], response.status)
        return self._not_swapper()

    def _not_swapper(self) -> NotRunning:
        return NotRunning(f"What answers at {self.url} is not swapper. Check --url or SWAPPER_URL.")
