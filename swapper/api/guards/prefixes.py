"""The several addresses of a route, made one before anything else looks at its path."""

import re
from urllib.parse import quote

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from swapper.api.dialects.ollama import PREFIX

CHAT_PAGE = "/llama"
_FOR_OLLAMA = "swapper.for_ollama"
# All of Ollama's but /, /api/version and /api/status, which swapper has too.
_ON_MAIN_PORT = re.compile(
    r"/api/(chat|generate|embed|embeddings|tags|show|ps|pull|delete|create|copy|push|blobs/.*)"
)
_PAGE_FILE = re.compile(
    r"/|(/[\w@~-][\w.@~-]*)+\.(html|js|css|json|svg|png|ico|webmanifest|woff2?|wasm)"
)


def is_for_ollama(request: HTTPConnection) -> bool:
    """Whether the request came to Ollama's API, which has some of OpenAI's routes too."""
    return bool(request.scope.get(_FOR_OLLAMA))


def is_page_file(path: str) -> bool:
    return path.startswith(CHAT_PAGE) and bool(_PAGE_FILE.fullmatch(path[len(CHAT_PAGE) :] or "/"))


class Prefixes:
    def __init__(self, app: ASGIApp, ollama_port: int | None) -> None:
        self._app = app
        self._ollama_port = ollama_port

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = given = scope["path"]
        is_ollamas_port = self._ollama_port and scope["server"][1] == self._ollama_port
        if is_ollamas_port or _ON_MAIN_PORT.fullmatch(path):
            path = PREFIX + path
        if path == PREFIX or path.startswith(f"{PREFIX}/"):
            scope[_FOR_OLLAMA] = True
            if path.startswith(f"{PREFIX}/v1/"):
                path = path.removeprefix(PREFIX)
        elif path.startswith(f"{CHAT_PAGE}/") and not is_page_file(path):
            path = path.removeprefix(CHAT_PAGE)  # the page calls its server by relative paths
        if path != given:
            scope["path"] = path
            scope["raw_path"] = quote(path).encode()
        await self._app(scope, receive, send)
