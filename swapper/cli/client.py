"""Asking a running swapper. It uses http.client, as httpx would triple a command's start-up."""

import http.client
import json
import os
import re
from typing import Any
from urllib.parse import quote, urlsplit

from swapper.errors import CommandError

DEFAULT_URL = "http://127.0.0.1:8080"


class NotRunning(CommandError):
    pass


class Refused(CommandError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, url: str | None) -> None:
        url = url or os.environ.get("SWAPPER_URL") or DEFAULT_URL
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.key = os.environ.get("SWAPPER_API_KEY", "").strip()

    @property
    def is_local(self) -> bool:
        return re.match(r"https?://(localhost|127(\.\d+){3}|\[::1\])(:|/|$)", self.url) is not None

    def serves(self, name: str) -> bool:
        """It makes the server look for new models."""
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
            said = self._decode(response, is_ollamas=path.startswith("/ollama/"))["error"]
            raise Refused(said if isinstance(said, str) else said["message"], response.status)
        return response

    def ask(self, method: str, path: str, body: Any = None, timeout: float | None = 10) -> Any:
        return self._decode(self.open(method, path, body, timeout))

    def _decode(self, response: http.client.HTTPResponse, *, is_ollamas: bool = False) -> Any:
        try:
            answer = json.load(response)
            if response.status < 400 or isinstance(
                answer["error"] if is_ollamas else answer["error"]["code"], str
            ):
                return answer
        except (ValueError, LookupError, TypeError, OSError, http.client.HTTPException):
            pass
        raise NotRunning(f"What answers at {self.url} is not swapper. Check --url or SWAPPER_URL.")
