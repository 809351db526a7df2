"""Who may call swapper: API keys, other nodes, and web pages."""

import base64
import contextlib
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from swapper.api.guards import cors, sign_out
from swapper.api.guards.browsers import check_browser
from swapper.api.guards.local import is_from_own_machine
from swapper.api.guards.prefixes import is_page_file
from swapper.api.guards.refusals import refuse
from swapper.api.guards.revocation import while_valid
from swapper.api.guards.roles import CALLER, TOKEN, caller_of, check_is_admin
from swapper.cluster import node_auth
from swapper.config.types import Config
from swapper.errors import Refusal, key_needed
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


def check_may_manage(request: HTTPConnection) -> None:
    """Raise Refusal unless the caller may fill the disk or delete from it."""
    check_is_admin(request)
    if not (caller_of(request).owner or is_from_own_machine(request)):
        cause = "Without apiKeys, only programs on swapper's own machine may pull or delete models"
        raise Refusal("not_allowed", f"{cause}. Run `swapper pull` there, or set apiKeys.")


def may_read_text(request: HTTPConnection) -> bool:
    """Whether the caller may read its own conversations. Without keys, those are everybody's."""
    return bool(caller_of(request).owner) or is_from_own_machine(request)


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
        if origin:
            send = _adding(Headers(cors.reply_headers(origin, config)).raw, send)
        try:
            if node_auth.HEADER in headers:
                send = self._admit_node(scope, headers[node_auth.HEADER], send)
                receive = _checking_content(scope, receive)
            elif method == "OPTIONS":
                app = Response(status_code=204, headers=cors.preflight_headers(headers, config))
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


def _adding(extra: RawHeaders, send: Send) -> Send:
    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), *extra]}
        await send(message)

    return sending
