"""Who may call swapper: API keys, and what web pages may do where there are none.

Any page that the user opens can send requests to localhost. Without keys, a browser's request is
accepted only from swapper's own pages, a desktop app or a listed origin.
Other clients are never affected.
"""

import base64
import contextlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Collection
from functools import cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from swapper.api.guards import sign_out
from swapper.api.guards.prefixes import is_page_file
from swapper.api.guards.refusals import refuse
from swapper.api.guards.revocation import while_valid
from swapper.api.guards.roles import CALLER, TOKEN, caller_of, check_is_admin
from swapper.cluster import node_auth
from swapper.config.types import Config
from swapper.errors import Refusal, key_needed, quote
from swapper.runtime import Runtime
from swapper.service.callers import Caller
from swapper.system.hashing import key_digest

RawHeaders = list[tuple[bytes, bytes]]
# Health, and the way to static files.
OPEN_PATHS = (
    "/health",
    "/v1/health",
    "/wol-health",
    "/",
    "/favicon.ico",
    "/upstream",
    "/ui",
    "/ollama",
    "/ollama/",
)
# No web page can have these origins. Tauri uses the last on Windows.
_DESKTOP_APP = re.compile(
    r"(app|tauri|capacitor|vscode-webview|vscode-file)://[^/\s]*|https?://tauri\.localhost"
)
_EXPOSED = "X-Swapper-Model, X-Swapper-Slot, X-Swapper-Node, X-Swapper-Cache, Server-Timing"
_EXPOSED += ", X-Swapper-Ignored"


def check_may_manage(request: HTTPConnection) -> None:
    """Raise Refusal unless the caller may fill the disk or delete from it."""
    check_is_admin(request)
    if not (caller_of(request).owner or _is_from_own_machine(request)):
        cause = "Without apiKeys, only programs on swapper's own machine may pull or delete models"
        raise Refusal("not_allowed", f"{cause}. Run `swapper pull` there, or set apiKeys.")


def may_read_text(request: HTTPConnection) -> bool:
    """Whether the caller may read its own conversations. Without keys, those are everybody's."""
    return bool(caller_of(request).owner) or _is_from_own_machine(request)


def _is_from_own_machine(request: HTTPConnection) -> bool:
    """Whether it comes from a program here, and not through a proxy or from another site's page."""
    if request.client is None:  # it has left already
        return False
    headers = request.headers
    address = ipaddress.ip_address(request.client.host)
    is_local = (getattr(address, "ipv4_mapped", None) or address).is_loopback
    is_passed_on = any(name in headers for name in ("forwarded", "x-forwarded-for", "x-real-ip"))
    origin = headers.get("origin")
    is_from_page = origin is not None and origin.partition("://")[2] != headers.get("host")
    return is_local and not is_passed_on and not is_from_page


def changes_state(method: str, path: str) -> bool:
    """Whether the request may change swapper's state. Some of llama-swap's GET routes do."""
    loads = path.startswith(("/upstream/", "/comfyui", "/v1/audio/", "/sdapi/", "/lora-adapters"))
    return method not in ("GET", "HEAD", "OPTIONS") or loads or path == "/unload"


def presented_keys(headers: Headers) -> list[tuple[bytes, bool]]:
    """Each key in the request, and whether a browser could have added it by itself."""
    keys = []
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        keys.append((value.strip().encode("latin-1"), False))
    if "x-api-key" in headers:
        keys.append((headers["x-api-key"].encode("latin-1"), False))
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            keys.append((base64.b64decode(value).partition(b":")[2], True))
    return keys


def without_keys(raw: RawHeaders, keys: Collection[str]) -> RawHeaders:
    """The headers, less each that holds one of swapper's keys."""
    known = {key.encode() for key in keys}

    def holds_one(header: tuple[bytes, bytes]) -> bool:
        decoded = (key for key, _ in presented_keys(Headers(raw=[header])))
        return not known.isdisjoint([*header[1].split(), *decoded])

    return [header for header in raw if not holds_one(header)]


def authenticate(headers: Headers, config: Config) -> tuple[Caller, bool]:
    """The caller, and whether a browser could have added its key by itself. Raises Refusal.

    Digests are compared, so that the time shows nothing of a key's length.
    """
    known = [(key_digest(key.encode()), entry) for key, entry in config.api_keys.items()]
    for key, ambient in presented_keys(headers):
        if ambient and sign_out.disregards_password(headers):
            continue
        digest = key_digest(key)
        if matches := [entry for other, entry in known if hmac.compare_digest(digest, other)]:
            return Caller.of(matches[0]), ambient
    raise key_needed()


@cache
def _own_names() -> frozenset[str]:
    name = socket.gethostname().lower()
    short = name.partition(".")[0]
    return frozenset({"localhost", "host.docker.internal", name, short, f"{short}.local"})


def _host_name(netloc: str) -> str:
    try:
        return (urlsplit(f"//{netloc}").hostname or "").rstrip(".")
    except ValueError:
        return netloc


def _is_listed_host(netloc: str, config: Config) -> bool:
    listed = {_host_name(host.rpartition("://")[2]) for host in config.allowed_hosts}
    return _host_name(netloc) in listed


def _is_our_host(netloc: str, config: Config) -> bool:
    """Whether the name is this machine's own. Any other may be a site's that points here."""
    name = _host_name(netloc)
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    own = name in _own_names() or name.endswith(".localhost")
    return own or "*" in config.allowed_hosts or _is_listed_host(netloc, config)


def _is_allowed_origin(origin: str, config: Config) -> bool:
    is_listed = origin in config.allowed_origins or "*" in config.allowed_origins
    return is_listed or _DESKTOP_APP.fullmatch(origin) is not None


def check_browser(headers: Headers, method: str, path: str, config: Config) -> None:
    """Raise Refusal if the request comes from a web page that may not use swapper."""
    agent = headers.get("user-agent", "")
    site = headers.get("sec-fetch-site")
    source = headers.get("origin") or "/".join(headers.get("referer", "").split("/")[:3])
    looks_like_browser = agent.startswith("Mozilla/") and "PowerShell" not in agent
    if not (source or site or looks_like_browser):
        return
    host = headers.get("host", "").lower()
    source = source.lower()
    listed_as_origin = any(origin.endswith(f"://{host}") for origin in config.allowed_origins)
    if not (_is_our_host(host, config) or listed_as_origin):
        cause = f"Browsers may not reach swapper as {quote(_host_name(host))}"
        fix = "Add that name to allowedHosts in the config, or set apiKeys"
        raise Refusal("host_not_allowed", f"{cause}. {fix}.")
    netloc = source.partition("://")[2]
    if _is_allowed_origin(source, config):
        return
    if source:
        own = netloc == host or site == "same-origin" or _is_listed_host(netloc, config)
    elif site:
        own = site in ("same-origin", "none")
    else:  # over plain HTTP a browser sends no Sec-Fetch-Site, and a page can hide its Referer
        own = not ("accept-language" in headers and changes_state(method, path))
    if not own:
        cause = f"A page from {quote(source) if source else 'another site'} may not use swapper"
        fix = "Add its origin to allowedOrigins in the config, or set apiKeys"
        raise Refusal("origin_not_allowed", f"{cause}. {fix}.")


def _needs_no_key(path: str) -> bool:
    return path in OPEN_PATHS or path.startswith("/ui/") or is_page_file(path)


class Access:
    """The middleware that finds out who is calling, and refuses those who may not."""

    def __init__(self, app: ASGIApp, runtime: Runtime, auth: node_auth.NodeAuth | None) -> None:
        self._app = app
        self._runtime = runtime
        self._auth = auth

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        config = self._runtime.config
        headers = Headers(scope=scope)
        method = scope.get("method", "POST")  # a websocket has none
        path = scope["path"]
        origin = headers.get("origin")
        app = self._app
        if origin and (config.api_keys or _is_allowed_origin(origin.lower(), config)):
            send = _allowing(origin, origin.lower() in config.allowed_origins, send)
        try:
            if node_auth.HEADER in headers:
                send = self._admit_node(scope, headers[node_auth.HEADER], send)
                receive = _checking_content(scope, receive)
            elif method == "OPTIONS":
                app = _preflight(headers)
                if not config.api_keys:
                    check_browser(headers, method, path, config)
            elif not _needs_no_key(path):
                if config.api_keys:
                    caller, is_ambient = authenticate(headers, config)
                    scope[CALLER] = caller
                    if is_ambient:
                        send = _adding(sign_out.cookies(headers), send)
                        check_browser(headers, method, path, config)
                else:
                    scope[CALLER] = Caller()
                    check_browser(headers, method, path, config)
                if method == "GET" or scope["type"] == "websocket":
                    app = while_valid(app, self._runtime)
        except Refusal as refusal:
            response = refuse(self._runtime, scope, refusal)
            if "x-requested-with" in headers:  # a script, which a password dialog would interrupt
                del response.headers["www-authenticate"]
            elif refusal.status == 401:
                send = _adding(sign_out.cookies(headers), send)
            app = response
        await app(scope, receive, send)

    def _admit_node(self, scope: Scope, header: str, send: Send) -> Send:
        try:
            if self._auth is None:
                raise ValueError("this swapper is in no cluster")
            given = self._auth.accept(header, scope["path"])
        except ValueError as error:
            raise Refusal("not_a_node", f"This is no request of another node: {error}.") from None
        scope[TOKEN] = given
        scope[CALLER] = Caller(
            owner=given.owner,
            name=given.key_name,
            role=given.role,
            priority=given.priority,
            concurrency=given.concurrency,
        )
        return _adding([(node_auth.HEADER.encode(), self._auth.receipt(given).encode())], send)


def _checking_content(scope: Scope, receive: Receive) -> Receive:
    """A `receive` that refuses the body at its end, unless it is the one that the node signed.

    Every route that is open to nodes reads its body to the end before it acts.
    """
    hasher = node_auth.content_hasher(scope.get("method", ""), scope["query_string"])

    async def receiving() -> Message:
        message = await receive()
        if message["type"] == "http.request":
            hasher.update(message.get("body", b""))
            if not message.get("more_body") and hasher.hexdigest() != scope[TOKEN].content:
                raise Refusal("not_a_node", "This is not the request that the other node sent.")
        return message

    return receiving


def _preflight(headers: Headers) -> Response:
    allowed = {
        "access-control-allow-methods": "GET, POST, PUT, PATCH, DELETE, OPTIONS",
        "access-control-allow-headers": headers.get("access-control-request-headers", "*"),
        "access-control-max-age": "86400",
    }
    return Response(status_code=204, headers=allowed)


def _allowing(origin: str, with_cookies: bool, send: Send) -> Send:
    extra = [
        (b"access-control-allow-origin", origin.encode("latin-1")),
        (b"access-control-expose-headers", _EXPOSED.encode()),
        (b"vary", b"Origin"),
    ]
    if with_cookies:
        extra.append((b"access-control-allow-credentials", b"true"))
    return _adding(extra, send)


def _adding(extra: RawHeaders, send: Send) -> Send:
    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), *extra]}
        await send(message)

    return sending
